"""A second fit of 100 rows, beside the first release, which comes from git's history."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import workload
from benchmarks.harness import alternate, report, session, timed

RELEASE = "885d430"


def serve() -> None:
    """Fit once for each line of input, and print the seconds."""
    from benchmarks.torch_speed import estimator

    with tempfile.TemporaryDirectory() as folder:
        rows = workload.dataframe(session(), f"{folder}/few", rows=100)
        net = estimator().setEpochs(None).setBatchSize(None)
        for _ in sys.stdin:
            print(timed(lambda: net.fit(rows))[0], flush=True)


def main(folder: str) -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE, "spark_dl_ml"])
    subprocess.run(["tar", "xC", folder], input=archive, check=True)
    here, pipes = os.getcwd(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", "from benchmarks.small_fit import serve; serve()"]
    drivers = [
        subprocess.Popen(
            command, cwd=root, env=os.environ | {"PYTHONPATH": f"{root}:{here}"}, **pipes
        )
        for root in (here, folder)
    ]

    def fit(driver: subprocess.Popen) -> float:
        print(file=driver.stdin, flush=True)
        return float(driver.stdout.readline())

    runs = [partial(fit, each) for each in drivers]
    alternate(*runs, rounds=2)
    ours, theirs = alternate(*runs, rounds=7)
    for driver in drivers:
        driver.communicate()
    report("A second fit of 100 rows on two workers", ours, "s")
    report(f"The same in release {RELEASE}", theirs, "s")
    report("Ours / that release", ours / theirs, "x", "at most 0.5")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)

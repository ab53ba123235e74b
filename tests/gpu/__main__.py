"""All that needs a GPU, the most important first: `python -m tests.gpu [PART...]`.

No part takes nine minutes or uses the network. A table of outcomes and figures comes last.
"""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil

from spark_dl_ml._worker import gpus
from tests import simulated_gpu

LIMIT_SECONDS = 530
MAIN = [f"tests/gpu/test_{name}.py" for name in ("contract", "digits", "fashion", "processes")]


def tests(markers, *arguments, **environment):
    return ["pytest", "-q", "--tb=short", "-m", markers, *arguments], environment


def benchmark(name):
    return ["benchmarks.gpu", name, *["--tiny"] * simulated_gpu.IS_ON], {}


PARTS = {
    "main": tests("gpu and not keras", *MAIN),
    "torch": tests("gpu and not keras", *(f"--ignore={each}" for each in MAIN)),
    "keras-on-torch": tests("gpu and keras", KERAS_BACKEND="torch"),
    "keras": tests("gpu and keras", KERAS_BACKEND="tensorflow"),
    **{name: benchmark(name) for name in ("w", "jpegs", "texts", "generation")},
    **{name: benchmark(name) for name in ("resnet", "offload", "fashion")},
}
NEEDS = {"keras-on-torch": "keras", "keras": "tensorflow"}


def run(arguments, environment):
    """Shows the output as it comes. Returns the outcome and the lines."""
    environment = os.environ | environment | {"HF_HUB_OFFLINE": "1"}
    command, lines = [sys.executable, "-u", "-m", *arguments], []
    started = time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        alarm = threading.Timer(LIMIT_SECONDS, kill, [psutil.Process(process.pid)])
        alarm.start()
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line.rstrip())
            process.wait()
        finally:
            alarm.cancel()
    if time.monotonic() - started >= LIMIT_SECONDS:
        return "TIMED OUT", lines
    return "FAILED" if process.returncode else "ok", lines


def kill(process):
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            each.kill()


def summary(arguments, lines):
    if arguments[0] != "pytest":
        return list(filter(None, lines))
    problems = [line[:110] for line in lines if re.match("FAILED|ERROR|SKIPPED", line)]
    return [*lines[-1:], *problems]


def main(names):
    if unknown := set(names) - PARTS.keys():
        return f"There is no part {min(unknown)!r}. The parts are: {', '.join(PARTS)}."
    if not gpus.visible():
        return "There is no GPU: none is in CUDA_VISIBLE_DEVICES or, if that is unset, nvidia-smi."
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    device = subprocess.run(probe, capture_output=True, text=True)
    if device.returncode:
        return f"There is no GPU that torch can use. {device.stderr.splitlines()[-1]}"

    table, failed = [f"{len(gpus.visible())} x {device.stdout.strip()}"], False
    if simulated_gpu.IS_ON:
        table[0] += ": this is no GPU run, and its figures mean nothing"
    for name in names or PARTS:
        print(f"\n== {name}", flush=True)
        started, outcome, lines = time.monotonic(), "skipped", [f"It needs {NEEDS.get(name)}."]
        if find_spec(NEEDS.get(name, "torch")):
            outcome, lines = run(*PARTS[name])
            lines = summary(PARTS[name][0], lines)
        if outcome == "ok" and re.match(r"Skipped|\d+ skipped", lines[0]):
            outcome = "skipped"
        failed |= outcome.isupper()
        table += [f"{name:<16}{outcome:<10}{time.monotonic() - started:>4.0f} s"]
        table += [f"    {line}" for line in lines]
    print("", *table, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

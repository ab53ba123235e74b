"""MLflow's servers, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen


@contextmanager
def running(*command, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, place = f"http://127.0.0.1:{port}", ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", *command, *place],
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | environment,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 180
        while not _answers(url):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url):
    with suppress(OSError), urlopen(f"{url}/health", timeout=5):
        return True
    return False

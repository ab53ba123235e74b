"""One fit's record in MLflow. The driver writes it, so workers need no credentials."""

import hashlib
import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from numbers import Real
from queue import SimpleQueue
from typing import Any

from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import summarize, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.mlflow_runs import CLAIMED_TAG, LoggedFit, MlflowRun
from spark_dl_ml._ml.plots import plot_history
from spark_dl_ml._train.trainer import EpochRecord

PATIENCE_SECONDS = 20.0
_LONGEST_PARAM = 6000


class FitLogger:
    """Logs a fit under its `parent` run, if any. It never raises, and waits only in `close`.

    The first `direct` fit logs into the parent, and every other into a child run.
    """

    def __init__(
        self, parent: MlflowRun | None, name: str, params: dict[str, Any], direct: bool
    ) -> None:
        self._parent, self._name, self._direct = parent, name, direct
        self.params = params
        self.logged = LoggedFit()
        self._epochs: dict[int, EpochRecord] = {}
        self._calls: _CallQueue | None = None  # None until the fit begins, and without a parent.
        self._has_ended = False
        self._problem: str | None = None
        # Only the queue's thread touches these.
        self._client: Any = None
        self._run_id: str | None = None

    def begin(self, schema: Schema, manifest: Manifest) -> None:
        if self._parent and not self._calls:
            self._calls = _queue_for(self._parent.tracking_uri)
            self._calls.send(partial(self._guard, partial(self._start, self._parent)))
            self._send(partial(self._log_data, schema.describe(manifest.columns), manifest))

    def log_epochs(self, history: list[EpochRecord]) -> None:
        """Log what is new in these entries of `history`."""
        for record in history:
            known = self._epochs.setdefault(record["epoch"], {"epoch": record["epoch"]})
            if new := {name: value for name, value in record.items() if name not in known}:
                known |= new
                self._send(partial(self._log_metrics, new, record["epoch"], time.time()))

    def tag(self, name: str, value: str) -> None:
        self._send(lambda: self._client.set_tag(self._run_id, name, value))

    def end(self, status: str) -> None:
        if self._calls and not self._has_ended:
            if self._epochs and find_spec("matplotlib"):
                self._send(partial(self._log_plot, [self._epochs[e] for e in sorted(self._epochs)]))
            self._send(partial(self._terminate, status))
            self._has_ended = True

    def close(self) -> None:
        self.end("KILLED")  # A fit that has not ended was paused when its search broke off.
        if self._calls and not self._calls.wait():
            self._problem = self._problem or "The server does not answer."
        if self._problem:
            problem = re.sub(r"(?<=://)[^/@\s]*@", "", self._problem)
            warn(f"MLflow's record of this fit is incomplete. {problem}")

    def _send(self, call: Callable[[], None]) -> None:
        def if_started() -> None:
            if self._run_id:
                self._guard(call)

        if self._calls:
            self._calls.send(if_started)

    def _guard(self, call: Callable[[], None]) -> None:
        started = time.monotonic()
        try:
            call()
        except Exception as error:
            self._problem = self._problem or summarize(error)
            if time.monotonic() - started > PATIENCE_SECONDS:
                self._run_id = None  # The server is gone, and each further call would take as long.

    def _start(self, parent: MlflowRun) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient(parent.tracking_uri)
        run = self._client.get_run(parent.id)
        if run.info.status != "RUNNING":  # The estimator was copied within it, long ago.
            return
        if self._direct and CLAIMED_TAG not in run.data.tags:
            self._client.set_tag(parent.id, CLAIMED_TAG, self._name)
        else:
            tags = {"mlflow.parentRunId": parent.id, CLAIMED_TAG: self._name}
            run = self._client.create_run(run.info.experiment_id, tags=tags)
        self._run_id = run.info.run_id
        self.logged.run = MlflowRun(parent.tracking_uri, run.info.run_id)
        # A Param cannot be logged anew. Autologging writes the same text, whoever comes first.
        new = {name: value for name, value in self.params.items() if name not in run.data.params}
        params = [Param(name, str(value)[:_LONGEST_PARAM]) for name, value in new.items()]
        self._client.log_batch(self._run_id, params=params, synchronous=True)

    def _log_data(self, fields: list[dict[str, Any]], manifest: Manifest) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        columns = [{"name": f["name"], "type": _type_name(f["type"])} for f in fields]
        rows = {
            "num_rows": count_rows(manifest.train + manifest.validation),
            "validation_rows": count_rows(manifest.validation),
            "dropped_rows": manifest.dropped,
        }
        described = json.dumps({"fields": fields, "rows": rows})
        dataset = Dataset(
            name="training rows",
            digest=hashlib.sha256(described.encode()).hexdigest()[:8],
            source_type="code",
            source=json.dumps({"tags": {}}),
            schema=json.dumps({"mlflow_colspec": columns}),
            profile=json.dumps(rows),
        )
        context = InputTag("mlflow.data.context", "train")
        self._client.log_inputs(self._run_id, [DatasetInput(dataset, [context])])

    def _log_metrics(self, record: EpochRecord, epoch: int, when: float) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(re.sub(r"[^\w. -]", "_", name), float(value), int(when * 1000), epoch)
            for name, value in record.items()
            if isinstance(value, Real)
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def _log_plot(self, history: list[EpochRecord]) -> None:
        from matplotlib.figure import Figure

        figure = Figure()  # pyplot is for the main thread.
        plot_history(history, "loss", figure.subplots())
        self._client.log_figure(self._run_id, figure, "loss.png")

    def _terminate(self, status: str) -> None:
        if self._parent and self._run_id != self._parent.id:
            self._client.set_terminated(self._run_id, status)


class _CallQueue:
    """Makes calls in order, on a thread that does not keep Python from exiting."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._busy_since: float | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def wait(self) -> bool:
        """Wait until all calls are done, and return False if a single one takes too long."""
        done = threading.Event()
        self.send(done.set)
        while not done.wait(0.05):
            if (since := self._busy_since) and time.monotonic() - since > PATIENCE_SECONDS:
                return False
        return True

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            self._busy_since = time.monotonic()
            with suppress(Exception):  # A call reports its own failure. The next must still go.
                call()
            self._busy_since = None
            del call


@cache
def _queue_for(server: str) -> _CallQueue:
    return _CallQueue()


def _type_name(data_type: str | dict[str, Any]) -> str:
    if isinstance(data_type, str):
        return data_type
    if data_type["type"] == "array":
        return f"array<{_type_name(data_type['elementType'])}>"
    return "vector" if data_type["type"] == "udt" else data_type["type"]

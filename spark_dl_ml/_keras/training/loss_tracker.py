"""Collects the figures for `history` from Keras's metrics and from what each step returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.forward import to_numpy
from spark_dl_ml._keras.training.backend import Peers
from spark_dl_ml._keras.training.compiling import Compiled
from spark_dl_ml._keras.training.variables import add_up_metrics, assign, values
from spark_dl_ml._network.heads import prefix
from spark_dl_ml._train.metrics import NAMES, direction_by_name
from spark_dl_ml._train.trainer import TrainSetup


class KerasLossTracker:
    """Adds up the loss and metrics of an epoch's training, or of its validation."""

    def __init__(self, compiled: Compiled, setup: TrainSetup, peers: Peers) -> None:
        self._compiled, self._peers = compiled, peers
        several = len(setup.heads) > 1 and compiled.losses
        self._loss_names = [f"{prefix(h, setup.heads)}loss" for h in setup.heads] if several else []
        self._names: list[str] = []
        self._pending: list[list[tuple[int, Any]]] = []
        self._sums: Any = 0.0
        self._last: Any = None

    def summarize(self, logs: Any) -> Any:
        """Turn what `train_step` or `test_step` returned into one vector, within the step."""
        figures = dict(_numbers(logs)) if isinstance(logs, Mapping) else {}
        if "loss" not in figures:
            raise ConfigError("train_step and test_step must return a dict with an entry 'loss'.")
        hidden = internals.output_loss_names(self._compiled.network)
        figures = {"loss": 0} | {name: v for name, v in figures.items() if name not in hidden}
        for name, loss in zip(self._loss_names, self._compiled.losses, strict=False):
            if loss.value is not None:
                figures[name] = loss.value
        self._names = list(figures)
        return ops.stop_gradient(
            ops.stack([ops.cast(ops.convert_to_tensor(v), "float32") for v in figures.values()])
        )

    def record(self, parts: list[tuple[int, Any]]) -> None:
        """Note one step: the rows and the summary of each of this rank's micro-batches."""
        self._pending.append(parts)
        self._last = next((summary for rows, summary in parts[::-1] if rows), self._last)

    def latest(self) -> dict[str, float]:
        """Return this rank's own figures after the last step."""
        return dict(zip(self._names, to_numpy(self._pending[-1][-1][1]).tolist(), strict=True))

    def flush(self) -> np.ndarray:
        """Add up the noted steps over all ranks. Returns the loss after each."""
        steps = np.zeros((len(self._pending), len(self._names) + 1))
        for step, parts in zip(steps, self._pending, strict=True):
            for rows, summary in parts:
                if rows:
                    step += rows * np.append(to_numpy(summary), 1)
        steps, self._pending = self._peers.total(steps), []
        self._sums += steps.sum(axis=0)
        return steps[:, 0] / steps[:, -1]

    def finish(self) -> dict[str, float]:
        """Return the figures over all noted steps, and start anew."""
        network = self._compiled.network
        self.flush()
        trackers = self._find_trackers()
        add_up_metrics(network, self._peers)
        # A figure that is not the result of a metric is averaged over the rows.
        figures = dict(zip(self._names, self._sums[:-1] / self._sums[-1], strict=True))
        for metric in network.metrics:
            if any(to_numpy(each).any() for each in metric.variables):
                kept = _numbers({metric.name: metric.result()})
                figures |= {k: v for k, v in kept if k in figures and k not in self._loss_names}
        figures |= {name: metric.result() for name, metric in trackers.items()}
        for name, metric in self._compiled.metrics.items():
            results = dict(_numbers({name: metric.inner.result()}))
            if not results:
                raise ConfigError(f"Metric {name} must give one number. Set its `average`.")
            figures |= results
        self._sums = 0.0
        network.reset_metrics()
        return {name: float(to_numpy(value)) for name, value in figures.items()}

    def _find_trackers(self) -> dict[str, keras.Metric]:
        """Find the means that a step returns under other names, as "loss" for "total_loss"."""
        network, last, self._last = self._compiled.network, self._last, None
        known = {each.name for each in network.metrics if each.name in self._names}
        means = [
            m for m in network.metrics if type(m) is keras.metrics.Mean and m.name not in known
        ]
        if not means or type(network).train_step is keras.Model.train_step:
            return {}
        differs = np.zeros((len(self._names), len(means)))
        if last is not None:
            results = [to_numpy(ops.cast(each.result(), "float32")) for each in means]
            differs[:] = to_numpy(last)[:, None] != np.array(results)
        pairs = np.argwhere(self._peers.total(differs) == 0)
        return {self._names[figure]: means[mean] for figure, mean in pairs}

    def save(self) -> dict[str, Any]:
        """Return the state for a checkpoint. Call `flush` first."""
        return {"sums": self._sums, "metrics": values(self._compiled.network.metrics_variables)}

    def restore(self, saved: dict[str, Any]) -> None:
        network = self._compiled.network
        self._sums = saved["sums"]
        network.reset_metrics()
        # A metric that only a custom train_step builds covers just the rest of this epoch.
        if len(network.metrics_variables) == len(saved["metrics"]):
            assign(network.metrics_variables, saved["metrics"])

    def is_upward(self, name: str) -> bool | None:
        """Whether greater is better. None if the metric does not say, and has no usual name."""
        if name in self._compiled.metrics:
            metric = self._compiled.metrics[name].inner
        else:
            outer = self._compiled.network.metrics
            inner = [m for each in outer for m in getattr(each, "metrics", [])]
            metric = next((each for each in [*outer, *inner] if name.endswith(each.name)), None)
        if direction := metric and internals.direction(metric):
            return direction == "up"
        return direction_by_name(name) if name in (*NAMES, "acc") or name.endswith("loss") else None


def _numbers(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the logs' single numbers. Keras nests the compiled metrics in a dict of their own."""
    for name, value in logs.items():
        if isinstance(value, Mapping):
            yield from _numbers(value)
        elif not len(getattr(value, "shape", ())):
            yield name, value

"""Adds up an epoch's losses and metrics over all ranks, for `history`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spark_dl_ml._data.arrays import weigh_by_class
from spark_dl_ml._data.collator import Batch
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.training.criterion import LabelLosses, StepOutput
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.metrics import GatheredMetric, Means
from spark_dl_ml._torch.training.user_step import criterion_of
from spark_dl_ml._train.metrics import assign_metrics, unique_name
from spark_dl_ml._train.trainer import TrainSetup

# Metrics are updated with several batches at once, since an update may wait for the device.
_MOST_PENDING_VALUES = 1 << 22
_KNOWN = {"ndcg": True}  # The direction of a figure that a step may return.


class TorchLossTracker:
    """Only `flush` and `finish` wait for a GPU, or for the other ranks."""

    def __init__(self, setup: TrainSetup, forward: Forward, group: Group) -> None:
        self._setup, self._forward, self._group = setup, forward, group
        self.criterion = criterion_of(setup, forward)
        self._metrics: dict[str, tuple[int, GatheredMetric]] = {}  # Each with its label's index.
        for index, given in assign_metrics(setup, self.criterion.objectives):
            metric = GatheredMetric(given, setup, index, self.criterion.objectives[index])
            name = unique_name(setup, index, metric.name, self._metrics)
            self._metrics[name] = index, metric.to(group.device)
        self._pending: list[tuple[Tensor, Tensor]] = []  # For each step: totals and masses.
        self._unmeasured: list[list[Tensor]] = []  # For each batch: outputs, labels and weights.
        self._sums = np.zeros((2, len(self.criterion.weights)))
        self._figures = Means(group)

    @property
    def directions(self) -> dict[str, bool | None]:
        """Say for each figure whether it is better when higher. None if that is unknown."""
        names = [*self.losses(), *self._figures.names]
        figures = {name: False if name.endswith("loss") else _KNOWN.get(name) for name in names}
        return figures | {name: m.greater_is_better for name, (_, m) in self._metrics.items()}

    def check_room(self) -> None:
        for _, metric in self._metrics.values():
            metric.check_room(self._setup.rows)

    def record(self, batch: Batch, results: list[StepOutput], masses: Tensor | None) -> Tensor:
        """Note one step, and return its masses: those given, or else those in `results`.

        Nothing of `results` is kept, so they may be overwritten.
        """
        if masses is None:
            zero = torch.zeros(1, dtype=torch.float64, device=self._group.device)
            masses = sum((each.mass for each in results if each.mass is not None), zero)
        first, *rest = [torch.stack(each.totals) for each in results] or [torch.zeros_like(masses)]
        self._pending.append((sum(rest, first), masses))
        for result in results:
            for name, (mean, mass) in result.figures.items():
                self._figures.add(name, mean, mass)
        if self._metrics and results:
            outputs = [torch.cat(p) for p in zip(*(each.outputs for each in results), strict=True)]
            weights = [batch.weight] if self._setup.config.weighs_metrics else []
            targets: list[Any] = [*batch.labels, *weights]
            self._unmeasured.append([*outputs, *map(self._forward.unrounded, targets)])
            is_ragged = len({each[0].shape[1:] for each in self._unmeasured[-2:]}) > 1
            if is_ragged:  # Each batch has its own padding.
                self._measure(keep=1)
            if len(self._unmeasured) * sum(map(torch.numel, outputs)) > _MOST_PENDING_VALUES:
                self._measure()
        return masses

    def flush(self) -> np.ndarray:
        """Add up the noted steps over all ranks. Returns the sum of the totals of each step."""
        self._measure()
        if not self._pending:
            return np.zeros(0)
        totals, masses = (torch.stack(each).double() for each in zip(*self._pending, strict=True))
        steps = self._group.sum(torch.stack([totals, masses], dim=1)).cpu().numpy()
        self._pending = []
        self._sums += steps.sum(axis=0)
        return steps[:, 0].sum(axis=1)

    def losses(self) -> dict[str, float]:
        totals, masses = self._sums
        means = np.divide(totals, masses, out=np.zeros_like(totals), where=masses > 0)
        each = {
            f"{name}loss": float(mean)
            for name, mean in zip(self.criterion.prefixes, means, strict=True)
        }
        each.pop("loss", None)  # A single term has no prefix.
        return {"loss": float(means @ self.criterion.weights)} | each

    def finish(self) -> dict[str, float]:
        """Return the figures over all noted steps, and start anew."""
        self.flush()
        figures = self.losses()
        self._sums[:] = 0
        if not isinstance(self.criterion, LabelLosses):
            figures |= self._figures.finish()
        return figures | {name: m.compute(self._group) for name, (_, m) in self._metrics.items()}

    def save(self) -> dict[str, Any]:
        """Return the state for a checkpoint. Call `flush` first."""
        metrics = {name: metric.save() for name, (_, metric) in self._metrics.items()}
        return {"sums": self._sums.tolist(), "metrics": metrics, "figures": self._figures.save()}

    def restore(self, saved: dict[str, Any]) -> None:
        self._sums = np.array(saved["sums"])
        self._figures.restore(saved.get("figures", {}))
        for name, (_, metric) in self._metrics.items():
            metric.restore(saved["metrics"][name])

    def _measure(self, keep: int = 0) -> None:
        """Update the metrics with all batches but the last `keep`."""
        if batches := self._unmeasured[: len(self._unmeasured) - keep]:
            joined = [torch.cat(each) for each in zip(*batches, strict=True)]
            self._unmeasured = self._unmeasured[len(batches) :]
            targets = joined[len(self._setup.heads) :]
            weight = self._row_weights(targets)
            for index, metric in self._metrics.values():
                metric.update(joined[index], targets[index], weight)

    def _row_weights(self, targets: list[Tensor]) -> Tensor:
        """Return `weightCol` without the classes' weights, or else ones."""
        config, label = self._setup.config, targets[0]
        if not config.weighs_metrics:
            return torch.ones(len(label), dtype=torch.float64, device=label.device)
        weight = targets[-1].double()
        if config.class_weights:
            by_class = weigh_by_class(label.cpu().numpy(), np.array(config.class_weights))
            weight = weight / self._forward.unrounded(by_class)
        return weight

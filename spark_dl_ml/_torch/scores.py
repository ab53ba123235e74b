"""Turns a network's outputs into the loss to minimize, and keeps the figures for `history`."""

import numpy as np
import torch
from torch import Tensor

from spark_dl_ml._core.framework import Course
from spark_dl_ml._core.heads import prefix
from spark_dl_ml._core.metrics import assign_metrics, unique_name
from spark_dl_ml._data.batches import Batch
from spark_dl_ml._torch.forward import Forward, float_type
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.losses import Loss
from spark_dl_ml._torch.metrics import Metric


class Scores:
    """Tensors here have one entry for each label."""

    def __init__(self, course: Course, forward: Forward, group: Group) -> None:
        self._course, self._forward, self._group = course, forward, group
        recipe, dtype = course.recipe, getattr(torch, float_type(forward.network))
        self._losses = [Loss(given).to(group.device, dtype) for given in recipe.losses]
        self._weights = np.array(recipe.loss_weights or [1.0] * len(self._losses))
        self._prefixes = [prefix(head, course.heads) for head in course.heads]
        self._mass_is_rows = course.equal_rows and all(
            loss.counts_rows(head) for loss, head in zip(self._losses, course.heads, strict=True)
        )
        self._metrics = self._make_metrics()
        self._pending: list[Tensor] = []
        self._sums = np.zeros((2, len(self._losses)))

    @property
    def directions(self) -> dict[str, bool]:
        losses = dict.fromkeys(["loss", *(f"{each}loss" for each in self._prefixes)], False)
        return losses | {name: m.greater_is_better for name, (_, m) in self._metrics.items()}

    def masses(self, batch: Batch) -> Tensor:
        """This rank's part of what each label's total is divided by."""
        if self._mass_is_rows or not batch.rows:
            shape, device = (len(self._losses),), self._group.device
            return torch.full(shape, batch.rows, dtype=torch.float64, device=device)
        labels, weight = self._targets(batch)
        pairs = zip(self._losses, labels, strict=True)
        return torch.stack([loss.mass(label, weight) for loss, label in pairs])

    def factors(self, batch: Batch, masses: Tensor) -> list[float]:
        """What each of this rank's totals is multiplied by to give its part of the step's loss."""
        if self._mass_is_rows:
            overall = [batch.total_rows] * len(self._losses)
        else:
            overall = self._group.sum(masses.clone()).tolist()
        return [
            float(weight if loss.is_sum else weight / mass if mass else 0)
            for loss, weight, mass in zip(self._losses, self._weights, overall, strict=True)
        ]

    def totals(self, batch: Batch) -> list[Tensor]:
        """Run the network, and update the metrics."""
        returned = self._forward(batch.inputs)
        # The network may have squeezed away the batch axis of a single row.
        outputs = [
            returned[h.key].reshape(batch.rows, *(h.shape or ())) for h in self._course.heads
        ]
        labels, weight = self._targets(batch)
        triples = zip(self._losses, outputs, labels, strict=True)
        totals = [loss.total(output, label, weight) for loss, output, label in triples]
        for index, metric in self._metrics.values():
            metric.update(outputs[index], labels[index])
        return totals

    def record(self, totals: list[list[Tensor]], masses: Tensor) -> None:
        """Note one step: this rank's totals for each micro-batch, and its masses."""
        step = torch.zeros_like(masses)
        for part in totals:
            step += torch.stack(part).detach()
        self._pending.append(torch.stack([step, masses]))

    def settle(self) -> np.ndarray:
        """Add up the noted steps over all ranks. Returns the sum of the totals of each step."""
        if not self._pending:
            return np.zeros(0)
        steps = self._group.sum(torch.stack(self._pending)).cpu().numpy()
        self._pending = []
        self._sums += steps.sum(axis=0)
        return steps[:, 0].sum(axis=1)

    def losses(self) -> dict[str, float]:
        totals, masses = self._sums
        means = np.divide(totals, masses, out=np.zeros_like(totals), where=masses > 0)
        each = {
            f"{name}loss": float(mean) for name, mean in zip(self._prefixes, means, strict=True)
        }
        return {"loss": 0.0} | each | {"loss": float(means @ self._weights)}

    def finish(self) -> dict[str, float]:
        """The figures over all that was noted, after which noting starts anew."""
        self.settle()
        figures = self.losses()
        self._sums[:] = 0
        return figures | {name: m.compute(self._group) for name, (_, m) in self._metrics.items()}

    def _targets(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        weight = None if batch.weight is None else self._forward.tensor(batch.weight)
        return [self._forward.tensor(label) for label in batch.labels], weight

    def _make_metrics(self) -> dict[str, tuple[int, Metric]]:
        course, objectives = self._course, [loss.objective for loss in self._losses]
        metrics: dict[str, tuple[int, Metric]] = {}
        for index, given in assign_metrics(course, objectives):
            metric = Metric(given, course.heads[index], objectives[index], course.recipe.threshold)
            name = unique_name(course, index, metric.name, metrics)
            metrics[name] = index, metric.to(self._group.device)
        return metrics

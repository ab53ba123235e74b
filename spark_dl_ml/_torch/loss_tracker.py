"""Turns a network's outputs into the loss to minimize, and keeps the figures for `history`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spark_dl_ml._core.framework import TrainSetup
from spark_dl_ml._core.heads import Head, prefix
from spark_dl_ml._core.metrics import assign_metrics, unique_name
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._loader.collator import Batch
from spark_dl_ml._torch.forward import Forward, float_type
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.losses import HeadLoss
from spark_dl_ml._torch.metrics import GatheredMetric

# Metrics are updated with several batches at once, since an update may wait for the device.
_MOST_PENDING_VALUES = 1 << 22


class StepOutput(NamedTuple):
    """What the network made of a batch or micro-batch, with an entry for each label."""

    totals: list[Tensor]
    outputs: list[Tensor]

    def detach(self) -> "StepOutput":
        return StepOutput(*([tensor.detach() for tensor in tensors] for tensors in self))


class TorchLossTracker:
    """Computes each label's loss and adds it up. Only `flush` and `finish` wait for a GPU."""

    def __init__(self, setup: TrainSetup, forward: Forward, group: Group) -> None:
        self._setup, self._forward, self._group = setup, forward, group
        config, dtype = setup.config, getattr(torch, float_type(forward.network))
        self._losses = [HeadLoss(given).to(group.device, dtype) for given in config.losses]
        self._weights = np.array(config.loss_weights or [1.0] * len(self._losses))
        self._prefixes = [prefix(head, setup.heads) for head in setup.heads]
        self._mass_is_rows = setup.equal_rows and all(
            loss.counts_rows(head) for loss, head in zip(self._losses, setup.heads, strict=True)
        )
        self._metrics = self._make_metrics()
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._unmeasured: list[list[Tensor]] = []  # For each batch: its outputs, then its labels.
        self._row_masses: dict[int, Tensor] = {}
        self._sums = np.zeros((2, len(self._losses)))

    @property
    def directions(self) -> dict[str, bool | None]:
        losses = dict.fromkeys(["loss", *(f"{each}loss" for each in self._prefixes)], False)
        return losses | {name: m.greater_is_better for name, (_, m) in self._metrics.items()}

    @property
    def losses_are_builtin(self) -> bool:
        return all(loss.is_builtin for loss in self._losses)

    def check_room(self) -> None:
        for _, metric in self._metrics.values():
            metric.check_room(self._setup.rows)

    def masses(self, batch: Batch) -> Tensor:
        """Return this rank's part of what each label's total is divided by."""
        if self._mass_is_rows or not batch.rows:
            if batch.rows not in self._row_masses:
                full = np.full(len(self._losses), float(batch.rows))
                self._row_masses[batch.rows] = torch.as_tensor(full, device=self._group.device)
            return self._row_masses[batch.rows]
        labels, weight = self._targets(batch)
        pairs = zip(self._losses, labels, strict=True)
        return torch.stack([loss.mass(label, weight) for loss, label in pairs])

    def overall(self, masses: Tensor) -> Tensor | None:
        """Sum the masses over all ranks, unless they are just the step's rows."""
        return None if self._mass_is_rows else self._group.sum(masses.clone())

    def loss(self, result: StepOutput, rows: int, overall: Tensor | None) -> Tensor:
        """Return a micro-batch's part of the loss of a step with so many rows."""
        parts = []
        for index, (loss, total) in enumerate(zip(self._losses, result.totals, strict=True)):
            factor = float(self._weights[index])
            if loss.is_sum or overall is None:
                parts.append(total * (factor if loss.is_sum else factor / rows))
            else:
                parts.append(total * torch.where(overall[index] > 0, factor / overall[index], 0))
        return sum(parts[1:], parts[0])

    def evaluate(self, batch: Batch) -> StepOutput:
        return self.compare(self._forward(batch.ready().inputs), batch)

    def compare(self, returned: dict[str, Tensor], batch: Batch) -> StepOutput:
        outputs = [_output_for(head, returned, batch.rows) for head in self._setup.heads]
        labels, weight = self._targets(batch)
        triples = zip(self._losses, outputs, labels, strict=True)
        return StepOutput([loss.total(output, y, weight) for loss, output, y in triples], outputs)

    def record(self, batch: Batch, results: list[StepOutput], masses: Tensor) -> None:
        """Note one step. Nothing of `results` is kept, so they may be overwritten."""
        first, *rest = [torch.stack(each.totals) for each in results] or [torch.zeros_like(masses)]
        self._pending.append((sum(rest, first), masses))
        if self._metrics and results:
            outputs = [torch.cat(p) for p in zip(*(each.outputs for each in results), strict=True)]
            self._unmeasured.append(outputs + self._targets(batch)[0])
            if len(self._unmeasured) * sum(map(torch.numel, outputs)) > _MOST_PENDING_VALUES:
                self._measure()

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
            f"{name}loss": float(mean) for name, mean in zip(self._prefixes, means, strict=True)
        }
        return {"loss": 0.0} | each | {"loss": float(means @ self._weights)}

    def finish(self) -> dict[str, float]:
        """Return the figures over all noted steps, and start anew."""
        self.flush()
        figures = self.losses()
        self._sums[:] = 0
        return figures | {name: m.compute(self._group) for name, (_, m) in self._metrics.items()}

    def save(self) -> dict[str, Any]:
        """Return the state for a checkpoint. Call `flush` first."""
        metrics = {name: metric.save() for name, (_, metric) in self._metrics.items()}
        return {"sums": self._sums.tolist(), "metrics": metrics}

    def restore(self, saved: dict[str, Any]) -> None:
        self._sums = np.array(saved["sums"])
        for name, (_, metric) in self._metrics.items():
            metric.restore(saved["metrics"][name])

    def _measure(self) -> None:
        if self._unmeasured:
            joined = [torch.cat(each) for each in zip(*self._unmeasured, strict=True)]
            self._unmeasured = []
            for index, metric in self._metrics.values():
                metric.update(joined[index], joined[len(self._losses) + index])

    def _targets(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        weight = None if batch.weight is None else self._forward.tensor(batch.weight)
        return [self._forward.tensor(label) for label in batch.labels], weight

    def _make_metrics(self) -> dict[str, tuple[int, GatheredMetric]]:
        setup, objectives = self._setup, [loss.objective for loss in self._losses]
        metrics: dict[str, tuple[int, GatheredMetric]] = {}
        for index, given in assign_metrics(setup, objectives):
            metric = GatheredMetric(
                given, setup.heads[index], objectives[index], setup.config.threshold
            )
            name = unique_name(setup, index, metric.name, metrics)
            metrics[name] = index, metric.to(self._group.device)
        return metrics


def _output_for(head: Head, returned: dict[str, Tensor], rows: int) -> Tensor:
    """Find a head's output, also if training wraps it otherwise, as Inception does."""
    if head.key in returned:
        output = returned[head.key]
    elif head.key.isdigit() and int(head.key) < len(returned):
        output = list(returned.values())[int(head.key)]
    elif list(returned) == ["0"]:
        output = returned["0"]
    else:
        raise ConfigError(
            f"In training the model returns the outputs {list(returned)}, but not {head.key!r}, as "
            "it does otherwise. Give them the same names in both modes."
        )
    # It may have squeezed away the batch axis of a single row. Other axes may follow the padding.
    shape = head.shape or ()
    return (
        output
        if output.shape[:1] == (rows,) and output.ndim > len(shape) > 0
        else output.reshape(rows, *shape)
    )

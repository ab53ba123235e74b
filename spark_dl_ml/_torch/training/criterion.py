"""What a step minimizes, in a form that adds up over ranks and micro-batches.

A mean loss is a *total* over a *mass*: the rows, their weights, or the tokens that are not ignored.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.heads import Head, prefix
from spark_dl_ml._torch.forward import Forward, float_type
from spark_dl_ml._torch.training.losses import HeadLoss
from spark_dl_ml._train.objectives import Objective, target_type
from spark_dl_ml._train.trainer import TrainSetup


@dataclass
class StepOutput:
    """What a criterion made of a batch or micro-batch."""

    totals: list[Tensor]
    """For each term of the loss, its mean times its mass."""
    outputs: list[Tensor]
    """The network's output for each label, for the metrics."""
    mass: Tensor | None = None
    """The mass, if it is known only once the user's step has run."""
    figures: dict[str, tuple[Tensor, Tensor | int]] = field(default_factory=dict)
    """Other means for `history`, each with what it is over."""
    may_be_empty: bool = False
    """Whether the user's code has divided by a mass that may be 0."""

    def detach(self) -> "StepOutput":
        self.totals = [each.detach() for each in self.totals]
        self.outputs = [each.detach() for each in self.outputs]
        return self


class Criterion(ABC):
    """A step's loss is the sum of its terms: each one's total over its mass, times its weight."""

    prefixes: list[str]
    """What stands before "loss" in each term's name."""
    weights: np.ndarray
    objectives: list[Objective]
    mass_is_rows = False
    is_builtin = False
    """Whether it runs none of the user's code."""

    @abstractmethod
    def masses(self, batch: Batch) -> Tensor | None:
        """Return each term's mass in these rows, or None if that comes with `evaluate`."""

    @abstractmethod
    def evaluate(self, batch: Batch) -> StepOutput: ...

    @abstractmethod
    def loss(self, result: StepOutput, rows: int, overall: Tensor | None) -> Tensor:
        """Return a micro-batch's part of the loss of a step with so many rows over all ranks.

        `overall` has each term's mass over all ranks, unless that is the rows or not yet known.
        """


class LabelLosses(Criterion):
    """The `loss` Param: a term for each label, which compares it with one of the outputs."""

    def __init__(self, setup: TrainSetup, forward: Forward) -> None:
        self._heads, self._forward = setup.heads, forward
        config, dtype = setup.config, getattr(torch, target_type(float_type(forward.network)))
        self._losses = [HeadLoss(given).to(forward.device, dtype) for given in config.losses]
        self._row_masses: dict[int, Tensor] = {}
        self.prefixes = [prefix(head, setup.heads) for head in setup.heads]
        self.weights = np.array(config.loss_weights or [1.0] * len(self._losses))
        self.objectives = [loss.objective for loss in self._losses]
        self.is_builtin = all(loss.is_builtin for loss in self._losses)
        self.mass_is_rows = setup.equal_rows and all(
            loss.counts_rows(head) for loss, head in zip(self._losses, setup.heads, strict=True)
        )

    def masses(self, batch: Batch) -> Tensor:
        if self.mass_is_rows or not batch.rows:
            if batch.rows not in self._row_masses:
                full = np.full(len(self._losses), float(batch.rows))
                self._row_masses[batch.rows] = torch.as_tensor(full, device=self._forward.device)
            return self._row_masses[batch.rows]
        labels, weight = self._targets(batch)
        pairs = zip(self._losses, labels, strict=True)
        return torch.stack([loss.mass(label, weight) for loss, label in pairs])

    def evaluate(self, batch: Batch) -> StepOutput:
        return self.compare(self._forward(batch.ready().inputs), batch)

    def compare(self, returned: dict[str, Tensor], batch: Batch) -> StepOutput:
        outputs = [output_for(head, returned, batch.rows) for head in self._heads]
        labels, weight = self._targets(batch)
        triples = zip(self._losses, outputs, labels, strict=True)
        return StepOutput([loss.total(output, y, weight) for loss, output, y in triples], outputs)

    def loss(self, result: StepOutput, rows: int, overall: Tensor | None) -> Tensor:
        parts = []
        for index, (loss, total) in enumerate(zip(self._losses, result.totals, strict=True)):
            factor = float(self.weights[index])
            if loss.is_sum or overall is None:
                parts.append(total * (factor if loss.is_sum else factor / rows))
            else:
                parts.append(total * torch.where(overall[index] > 0, factor / overall[index], 0))
        return sum(parts[1:], parts[0])

    def _targets(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        weight = None if batch.weight is None else self._forward.unrounded(batch.weight)
        return [self._forward.unrounded(label) for label in batch.labels], weight


def output_for(head: Head, returned: dict[str, Tensor], rows: int) -> Tensor:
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

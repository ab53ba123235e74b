"""Figures over all ranks' rows: a label's torchmetrics, and the means that a step reports."""

import inspect
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spark_dl_ml._errors import ConfigError, WrongResult, suggest
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._train.metrics import NAMES, classifies
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import TrainSetup

_CLASSIFICATION = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1Score",
    "auc": "AUROC",
    "pr_auc": "AveragePrecision",
}
_REGRESSION = {
    "mae": "MeanAbsoluteError",
    "mse": "MeanSquaredError",
    "rmse": "MeanSquaredError",
    "r2": "R2Score",
}
_MOST_HELD_SCORES = 1 << 30


def check_metric(given: Any) -> None:
    if isinstance(given, str):
        if given not in NAMES:
            raise ConfigError(f"Unknown metric {given!r} in metrics. {suggest(given, NAMES)}")
        return
    import torchmetrics  # It takes seconds, so only a fit with metrics imports it.

    if not isinstance(given, torchmetrics.Metric):
        raise ConfigError(f"metrics takes names and torchmetrics objects, not {given!r}.")


class GatheredMetric:
    def __init__(self, given: Any, setup: TrainSetup, label: int, objective: Objective) -> None:
        head, config = setup.heads[label], setup.config
        self._head, self._objective = head, objective
        self._classifies = classifies(head, objective)
        if isinstance(given, str):
            self.name, self._metric = given, self._named(given, config.threshold)
        else:
            self.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(given).__name__).lower()
            self._metric = given.clone()
            for each in self._metric.modules():
                if hasattr(each, "_device"):  # It may be a GPU that only the driver has.
                    each._device = torch.device("cpu")
            self._metric.reset()
        self.greater_is_better: bool | None = self._metric.higher_is_better
        self._binary = type(self._metric).__name__.startswith("Binary")
        self._flattens = head.size == 1 and not hasattr(given, "takes_outputs_as_they_are")
        self._is_weighted = config.weighs_metrics
        # torchmetrics loses the spread of labels that have an offset.
        self._is_weighted |= isinstance(given, str) and given == "r2"
        if self._is_weighted:
            self._metric = self._weighted(given, config.threshold, setup.example.labels[label])
        self._metric.sync_on_compute = self._metric._to_sync = False

    def check_room(self, rows: int) -> None:
        """Refuse a metric that would hold too many scores until the epoch ends."""
        holds_all = any(isinstance(each, list) for each in self._metric._defaults.values())
        if holds_all and self._head.size > 2 and rows * self._head.size > _MOST_HELD_SCORES:
            raise ConfigError(
                f"Metric {self.name} would hold {rows:,} x {self._head.size:,} scores in memory, "
                f"but the limit is {_MOST_HELD_SCORES:,}. Pass a torchmetrics object with "
                "thresholds, such as MulticlassAUROC(num_classes, thresholds=100)."
            )

    def to(self, device: torch.device) -> "GatheredMetric":
        packing.move_loose_tensors(self._metric, device)
        self._metric.to(device)
        return self

    @torch.no_grad()
    def update(self, output: Tensor, label: Tensor, weight: Tensor) -> None:
        output = output.detach().to(torch.promote_types(output.dtype, torch.float32))
        if self._classifies:
            output, label, weight = self._as_probabilities(output, label, weight)
        elif self._flattens and label.numel() == output.numel():
            output, label = output.reshape(-1), label.reshape(-1)
        if len(label) and self._is_weighted:
            self._metric.update(output, label, sample_weight=_for_each(label, weight))
        elif len(label) and _counts_pairs_of_classes(self._metric) and output.ndim == 2:
            _count_by_class(self._metric, output, label)
        elif len(label):
            self._metric.update(output, label)

    def compute(self, group: Group) -> float:
        """Compute the value over all ranks' updates since the last call."""
        metric = self._metric
        # The library's own synchronization hangs, or mixes types, when a rank has had no rows.
        states = [state for state in group.gather(self.save()) if state is not None]
        if not states:
            return float("nan")
        if group.world > 1:
            reductions = metric._reductions.items()
            self.restore({n: _combine([s[n] for s in states], reduce) for n, reduce in reductions})
        value = metric.compute()
        metric.reset()
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ConfigError(f"Metric {self.name} must give one number. Set its `average`.")
        return float(value)

    def save(self) -> dict[str, Any] | None:
        states = self._metric.metric_state.items()
        return (
            {name: _on_cpu(each) for name, each in states} if self._metric.update_called else None
        )

    def restore(self, saved: dict[str, Any] | None) -> None:
        # An earlier release's sums, which have no weights, are left out of this epoch's value.
        if saved is not None and saved.keys() == self._metric._defaults.keys():
            device = self._metric.device
            for name, value in saved.items():
                setattr(self._metric, name, value)
            self._metric._update_count += 1
            self._metric.to(device)

    def _named(self, name: str, threshold: float) -> Any:
        import torchmetrics

        if name in _REGRESSION:
            settings = {"squared": False} if name == "rmse" else {}
            return getattr(torchmetrics, _REGRESSION[name])(**settings)
        head, options = self._head, dict[str, Any](validate_args=False)
        classes = (head.shape or (1,))[0] if self._objective.family == "classes" else head.size
        if not name.endswith("auc"):
            options |= {
                "threshold": threshold,
                "average": "micro" if name == "accuracy" else "macro",
            }
        if head.task == "multilabel":
            options |= {"task": "multilabel", "num_labels": head.size}
        elif classes <= 2 or self._objective.family == "binary":
            options |= {"task": "binary"}
        else:
            options |= {"task": "multiclass", "num_classes": classes}
        return getattr(torchmetrics, _CLASSIFICATION[name])(**options)

    def _weighted(self, given: Any, threshold: float, example: np.ndarray) -> Any:
        """Return a metric of the same meaning that takes the rows' weights."""
        from spark_dl_ml._torch.training import weighted_metrics

        metric = self._metric
        if not isinstance(given, str):
            if "sample_weight" in inspect.signature(metric.update).parameters:
                return metric
            raise WrongResult(
                f"Metric {type(given).__name__} cannot weigh rows by weightCol, as its update "
                f"takes no sample_weight. Give it that argument, or use one of {list(NAMES)}."
            )
        if given in _REGRESSION:
            return weighted_metrics.Errors(given, self._head.size, float(example.mean()))
        if given.endswith("auc"):
            return weighted_metrics.Areas(given)
        if classes := getattr(metric, "num_classes", None):
            return weighted_metrics.Counts(given, classes, None)
        return weighted_metrics.Counts(given, getattr(metric, "num_labels", 1), threshold)

    def _as_probabilities(
        self, output: Tensor, label: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply the link, as torchmetrics would guess batch by batch whether these are logits."""
        head = self._head
        independent = head.task == "multilabel" or head.size == 1
        independent |= self._objective.family == "binary"
        if head.link == "log_probabilities":
            output = output.exp()
        elif head.link != "probabilities":
            output = output.sigmoid() if independent else output.softmax(1)
        if independent:
            shape = (len(label), -1) if head.size > 1 and not self._binary else (-1,)
            return output.reshape(shape), (label > 0.5).long().reshape(shape), weight
        if label.shape == output.shape:
            label = label.argmax(1)
        output, label = output.movedim(1, -1).reshape(-1, output.shape[1]), label.reshape(-1).long()
        if self._objective.ignored_label is not None:
            counted = label != self._objective.ignored_label
            output, label, weight = (
                output[counted],
                label[counted],
                _for_each(label, weight)[counted],
            )
        return output[:, 1] if self._binary else output, label, weight


def _for_each(label: Tensor, weight: Tensor) -> Tensor:
    """Repeat a row's weight for each of its positions, where those have become rows."""
    return weight.repeat_interleave(len(label) // len(weight))


def _counts_pairs_of_classes(metric: Any) -> bool:
    """Whether it builds a whole confusion matrix on the way to four counts for each class."""
    if type(metric).update.__qualname__ != "MulticlassStatScores.update":
        return False
    return metric.average != "micro" and (metric.top_k, metric.multidim_average) == (1, "global")


def _count_by_class(metric: Any, output: Tensor, label: Tensor) -> None:
    """Update those four counts directly."""
    chosen = output.argmax(1)
    if metric.ignore_index is not None:
        chosen, label = (each[label != metric.ignore_index] for each in (chosen, label))
    right, predicted, actual = (
        torch.bincount(each, minlength=metric.num_classes)
        for each in (label[chosen == label], chosen, label)
    )
    others = len(label) - predicted - actual + right
    metric._update_state(right, predicted - right, others, actual - right)
    metric._update_count, metric._computed = metric._update_count + 1, None


def _on_cpu(state: Any) -> Any:
    return [each.cpu() for each in state] if isinstance(state, list) else state.cpu()


def _combine(states: list[Any], reduce: Any) -> Any:
    if isinstance(states[0], list):
        return [each for state in states for each in state]
    stacked = torch.stack(states) if getattr(reduce, "__name__", "") != "dim_zero_cat" else states
    return stacked if reduce is None else reduce(stacked)


class Means:
    """Named means, each as a total and a mass on the device. Ranks may differ in their names."""

    def __init__(self, group: Group) -> None:
        self._group, self._sums = group, dict[str, Tensor]()

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    def add(self, name: str, mean: Any, mass: Any) -> None:
        mean, mass = (as_number(each, self._group.device) for each in (mean, mass))
        self._sums[name] = self._sums.get(name, 0) + torch.stack([total_of(mean, mass), mass])

    def finish(self) -> dict[str, float]:
        """Return the means over all ranks, and start anew."""
        sums: dict[str, Any] = {}
        for own in self._group.gather(self.save()):
            sums |= {name: np.add(sums.get(name, 0), pair) for name, pair in own.items()}
        self._sums = {}
        return {name: float(total / mass if mass else 0) for name, (total, mass) in sums.items()}

    def save(self) -> dict[str, list[float]]:
        return {name: pair.tolist() for name, pair in self._sums.items()}

    def restore(self, saved: dict[str, list[float]]) -> None:
        place = {"dtype": torch.float64, "device": self._group.device}
        self._sums = {name: torch.tensor(pair, **place) for name, pair in saved.items()}  # type: ignore[arg-type]


def as_number(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64).reshape(())
    return torch.full((), float(value), dtype=torch.float64, device=device)


def total_of(mean: Tensor, mass: Tensor) -> Tensor:
    """Return what a mean was made of. A mean over nothing is NaN, and adds nothing."""
    return torch.where(mass > 0, mean * mass, 0)

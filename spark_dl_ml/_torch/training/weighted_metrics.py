"""The named metrics for rows with weights, which torchmetrics does not take.

Each has the value that torchmetrics would give if every row were repeated by its weight.
"""

import torch
from torch import Tensor
from torchmetrics import Metric


class Errors(Metric):
    """`mae`, `mse`, `rmse` or `r2`."""

    sums: Tensor

    def __init__(self, name: str, outputs: int, origin: float) -> None:
        """Labels are squared around `origin`, as a large offset would swallow their spread."""
        super().__init__()
        self.kind, self.origin = name, origin
        columns = outputs if name == "r2" else 1  # The others pool all values.
        self.add_state("sums", torch.zeros(4, columns, dtype=torch.float64), "sum")

    def update(self, output: Tensor, label: Tensor, sample_weight: Tensor) -> None:
        output, label = (each.double().reshape(len(label), -1) for each in (output, label))
        error = (output - label).abs() ** (1 if self.kind == "mae" else 2)
        centred = label - self.origin
        terms = torch.stack([torch.ones_like(label), error, centred, centred**2])
        self.sums += (sample_weight @ terms).sum_to_size(self.sums.shape)

    def compute(self) -> Tensor:
        error, mean, square = self.sums[1:] / self.sums[0]
        if self.kind == "r2":
            variance = square - mean**2
            return torch.where(variance > 0, 1 - error / variance, (error == 0).double()).mean()
        return error.sqrt() if self.kind == "rmse" else error


class Counts(Metric):
    """`accuracy`, `precision`, `recall` or `f1`. Without a threshold, the highest class wins."""

    sums: Tensor

    def __init__(self, name: str, columns: int, threshold: float | None) -> None:
        super().__init__()
        self.kind, self.threshold = name, threshold
        self.add_state("sums", torch.zeros(4, columns, dtype=torch.float64), "sum")

    def update(self, output: Tensor, label: Tensor, sample_weight: Tensor) -> None:
        if self.threshold is None:
            chosen = output.argmax(1)
            self.sums[0].index_add_(0, label, sample_weight * (chosen == label))
            self.sums[1].index_add_(0, chosen, sample_weight)
            self.sums[2].index_add_(0, label, sample_weight)
        else:
            chosen, label = (
                each.reshape(len(label), -1) for each in (output > self.threshold, label)
            )
            self.sums[:3] += sample_weight @ torch.stack([chosen * label, chosen, label]).double()
        self.sums[3] += sample_weight.sum()

    def compute(self) -> Tensor:
        right, chosen, actual, rows = self.sums
        if self.kind == "accuracy" and self.threshold is None:
            return right.sum() / actual.sum()
        if self.kind == "accuracy":
            return 1 - ((chosen + actual - 2 * right) / rows).mean()
        whole = {"precision": chosen, "recall": actual, "f1": (chosen + actual) / 2}[self.kind]
        values = (right / whole).nan_to_num()
        return (values[chosen + actual > 0] if self.threshold is None else values).mean()


class Areas(Metric):
    """`auc` or `pr_auc`, as the mean over the classes."""

    outputs: list[Tensor]
    labels: list[Tensor]
    weights: list[Tensor]

    def __init__(self, name: str) -> None:
        super().__init__()
        self.kind = name
        for state in ("outputs", "labels", "weights"):
            self.add_state(state, [], "cat")

    def update(self, output: Tensor, label: Tensor, sample_weight: Tensor) -> None:
        self.outputs.append(output.reshape(len(label), -1))
        self.labels.append(label.reshape(len(label), -1))
        self.weights.append(sample_weight)

    def compute(self) -> Tensor:
        output, label, weight = map(torch.cat, (self.outputs, self.labels, self.weights))
        is_index = label.shape != output.shape
        areas = [
            self._area(scores, label[:, 0] == column if is_index else label[:, column], weight)
            for column, scores in enumerate(output.T)
        ]
        return torch.stack(areas).nan_to_num().mean()

    def _area(self, scores: Tensor, is_positive: Tensor, weight: Tensor) -> Tensor:
        levels, level = (-scores).unique(return_inverse=True)  # From the highest score down.
        positives, both = (
            weight.new_zeros(len(levels)).index_add_(0, level, each)
            for each in (weight * is_positive, weight)
        )
        found, negatives = positives.cumsum(0), both - positives
        if self.kind == "pr_auc":
            return (positives * found / both.cumsum(0)).nansum() / found[-1]
        return (negatives * (found - positives / 2)).sum() / (found[-1] * negatives.sum())

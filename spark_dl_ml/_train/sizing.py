"""Builds the network to train, and tells the `model` Param what it asks to know of the data."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Column, Shape, Shapes
from spark_dl_ml._data.manifest import Manifest, Moments, count_rows
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.builder import build_network, check_model, parameters_of
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.seeds import seeded
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.objectives import Objective

_FILLED_IN = {"input_shapes", "num_classes", "data_summary"}
_KINDS = {"classification": "classes", "multilabel": "binary", "regression": "values"}
# With more classes than this, of which hardly any occur, the labels are codes and not indices.
_MANY_CLASSES = 1 << 16
_MOST_CLASSES_PER_SEEN = 100


@dataclass(frozen=True)
class NetworkBuilder:
    """Makes our own network from `model` and `modelParams`."""

    framework: TrainingFramework
    model: Any
    params: dict[str, Any]
    seed: int
    spills: bool = False
    """Whether the weights may be too large for this process, and so stay on disk."""

    def __post_init__(self) -> None:
        check_model(self.framework, self.model, self.params)

    @property
    def needs(self) -> set[str]:
        """The arguments that must be filled in from the data."""
        if self.framework.is_network(self.model):
            return set()
        return _FILLED_IN & set(parameters_of(self.model)) - set(self.params)

    def build(self, facts: dict[str, Any]) -> Any:
        arguments = {name: facts[name] for name in self.needs} | self.params
        with self.framework.spilling() if self.spills else nullcontext():
            return build_network(self.framework, self.model, arguments, self.seed)

    def widen(self, network: Any) -> None:
        with self.framework.spilling() if self.spills else nullcontext():
            self.framework.widen(network)

    def seeded(self) -> AbstractContextManager[None]:
        return seeded(self.framework, self.seed)


@dataclass(frozen=True, kw_only=True)
class NetworkSizer:
    """Gives a builder the facts that it needs."""

    builder: NetworkBuilder
    labels: Sequence[Column]
    objectives: Sequence[Objective]
    """An objective for each label, as far as they are known."""
    task: str
    shapes: Shapes
    manifest: Manifest
    input_facts: Sequence[dict[str, Any]]

    @property
    def kinds(self) -> list[str | None]:
        """For each label, what its output is to be. None where neither loss nor task says."""
        of_task = _KINDS.get(self.task)
        return [of_task if each.family == "unknown" else each.family for each in self.objectives]

    def check_kinds(self) -> None:
        """Refuse a label that may be classes, which `data_summary` would call plain values."""
        for label, kind in zip(self.labels, self.kinds, strict=True):
            is_open = "data_summary" in self.builder.needs and (kind, self.task) == (None, "auto")
            if is_open and self._looks_like_classes(label):
                raise ConfigError(
                    f"The loss does not say what label column {label.name!r} holds, which decides "
                    "the size of the model's output. Set task to 'classification' or 'regression'."
                )

    def build(self, features: Features) -> tuple[Any, Features]:
        """Build the network, and return it with the grouping of columns for which it was sized."""
        if not (features.can_join and {"input_shapes", "data_summary"} & self.builder.needs):
            return self._build(features), features
        try:
            network = self._build(features)
            if len(features.entries) in self.builder.framework.input_counts(network):
                return network, features
        except ConfigError as error:
            try:
                return self._build(features.joined()), features.joined()
            except ConfigError:
                raise error from error.__cause__
        features = features.fitted_to(self.builder.framework, network)
        return self._build(features), features

    def _build(self, features: Features) -> Any:
        needs = self.builder.needs
        for label, kind in zip(self.labels, self.kinds, strict=True):
            if kind == "values" or not {"num_classes", "data_summary"} & needs:
                continue
            if "num_classes" in needs or kind == "classes":
                self._check_classes_occur(label)
            if label.kind == "made":
                raise ConfigError(
                    f"model asks for {sorted(needs)}, but preprocess makes the label, whose "
                    "classes nothing counts. Give their number in modelParams."
                )
        counts = list(map(self._count_classes, self.labels))
        if "num_classes" in needs and not counts:
            raise ConfigError("model asks for num_classes, but there is no label. Set labelCol.")
        facts: dict[str, Any] = {
            "input_shapes": [list(shape) for shape in features.input_shapes(self.shapes)],
            "num_classes": counts[0] if len(counts) == 1 else counts,
        }
        if "data_summary" in needs:
            facts["data_summary"] = self._summary(features, counts)
        return self.builder.build(facts)

    def _summary(self, features: Features, counts: list[int]) -> dict[str, Any]:
        shapes, described = self.shapes, []
        for label, objective, kind, count in zip(
            self.labels, self.objectives, self.kinds, counts, strict=True
        ):
            outputs = count if kind == "classes" else prod(shapes[label.key])
            head = {"outputs": outputs, "kind": kind or "values", "link": objective.link}
            described.append(self._describe([label], shapes[label.key]) | head)
        pairs = zip(features.entries, features.input_shapes(shapes), strict=True)
        inputs = [self._describe(*pair) for pair in pairs]
        for entry, facts in zip(inputs, self.input_facts, strict=False):
            entry.update(facts)
        return {"inputs": inputs, "labels": described, "rows": count_rows(self.manifest.train)}

    def _describe(self, columns: Sequence[Column], shape: Shape) -> dict[str, Any]:
        """Summarize an input or label. What `preprocess` makes is taken to be standardized."""
        lists: dict[str, list[Any]] = {n: [] for n in ("mean", "std", "min", "max", "categories")}
        for column in columns:
            size, known = prod(self.shapes[column.key]), dict(column.categories)
            own = self.manifest.moments.get(column.key)
            own = own or Moments.of(np.repeat([[-1], [1]], size, axis=1))
            categories = np.array([known.get(place, 0) for place in range(size)])
            found = own.mean, own.std, own.least, own.most, categories
            for name, values in zip(lists, found, strict=True):
                lists[name] += values.tolist()
        return {"columns": [column.name for column in columns], "shape": list(shape), **lists}

    def _count_classes(self, label: Column) -> int:
        values, shape = self.manifest.ranges.get(label.key), self.shapes[label.key]
        if label.num_classes:
            return label.num_classes
        if shape or values is None or values.fraction is not None:
            return prod(shape)
        return max(2, int(values.extremes[-1]) + 1)

    def _check_classes_occur(self, label: Column) -> None:
        """Refuse a stray label, before a network gets an output for each number up to that."""
        values, count = self.manifest.ranges.get(label.key), self._count_classes(label)
        if values is None or label.num_classes or self.shapes[label.key] or count <= _MANY_CLASSES:
            return
        seen = len(values.distinct) if values.distinct else count_rows(self.manifest.train)
        below_highest = max(0, values.extremes[-2:][0]) + 2
        if count > _MOST_CLASSES_PER_SEEN * min(seen, below_highest):
            raise DataError(
                f"Label column {label.name!r} holds {count - 1}, so the model would get "
                f"{count:,} outputs, of which hardly any occur. Correct that label, index the "
                "classes with StringIndexer, or for a regression set task='regression'."
            )

    def _looks_like_classes(self, label: Column) -> bool:
        values = self.manifest.ranges.get(label.key)
        is_index = values is not None and values.fraction is None and values.extremes[0] >= 0
        return bool(label.num_classes) or (is_index and not self.shapes[label.key])

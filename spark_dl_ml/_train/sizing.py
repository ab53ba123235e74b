"""Builds the network, and tells a builder what it asks to know of the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Column, Shape, Shapes
from spark_dl_ml._data.manifest import Manifest, Moments, count_rows
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.features import Features
from spark_dl_ml._train import labels
from spark_dl_ml._train.builder import NetworkBuilder
from spark_dl_ml._train.objectives import Objective


def describe(
    columns: Sequence[Column], shape: Shape, shapes: Shapes, moments: Mapping[str, Moments]
) -> dict[str, Any]:
    """Summarize an input or label. What `preprocess` makes is taken to be standardized."""
    lists: dict[str, list[Any]] = {name: [] for name in ("mean", "std", "min", "max", "categories")}
    for column in columns:
        size, known = prod(shapes[column.key]), dict(column.categories)
        own = moments.get(column.key) or Moments.of(np.repeat([[-1], [1]], size, axis=1))
        categories = np.array([known.get(place, 0) for place in range(size)])
        for name, values in zip(
            lists, (own.mean, own.std, own.least, own.most, categories), strict=True
        ):
            lists[name] += values.tolist()
    return {"columns": [column.name for column in columns], "shape": list(shape), **lists}


_KINDS = {"classification": "classes", "multilabel": "binary", "regression": "values"}


@dataclass(frozen=True, kw_only=True)
class NetworkSizer:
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
        told = _KINDS.get(self.task)
        return [told if each.family == "unknown" else each.family for each in self.objectives]

    def check_kinds(self) -> None:
        """Refuse a label of which `data_summary` may well give a wrong idea."""
        for label, kind in zip(self.labels, self.kinds, strict=True):
            is_open = "data_summary" in self.builder.needs and (kind, self.task) == (None, "auto")
            if is_open and labels.looks_like_classes(label, self.shapes[label.key], self.manifest):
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
        needs, counts = self.builder.needs, []
        for label, kind in zip(self.labels, self.kinds, strict=True):
            if ("num_classes" in needs and kind != "values") or (
                "data_summary" in needs and kind == "classes"
            ):
                labels.check_classes_occur(label, self.shapes[label.key], self.manifest)
            if (
                {"num_classes", "data_summary"} & needs
                and label.kind == "made"
                and kind != "values"
            ):
                raise ConfigError(
                    f"model asks for {sorted(needs)}, but preprocess makes the label, whose "
                    "classes nothing counts. Give their number in modelParams."
                )
            counts.append(labels.count_classes(label, self.shapes[label.key], self.manifest))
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
        shapes, moments, described = self.shapes, self.manifest.moments, []
        for label, objective, kind, count in zip(
            self.labels, self.objectives, self.kinds, counts, strict=True
        ):
            outputs = count if kind == "classes" else prod(shapes[label.key])
            head = {"outputs": outputs, "kind": kind or "values", "link": objective.link}
            described.append(describe([label], shapes[label.key], shapes, moments) | head)
        pairs = zip(features.entries, features.input_shapes(shapes), strict=True)
        inputs = [describe(*pair, shapes, moments) for pair in pairs]
        for entry, facts in zip(inputs, self.input_facts, strict=False):
            entry.update(facts)
        return {"inputs": inputs, "labels": described, "rows": count_rows(self.manifest.train)}

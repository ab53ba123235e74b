"""Builds the network on the driver and runs a few rows through all that training will use."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from spark_dl_ml._core import summary
from spark_dl_ml._core.building import Builder
from spark_dl_ml._core.features import Features
from spark_dl_ml._core.framework import Course
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.inputs import first_that_works, match_inputs, shapes_of
from spark_dl_ml._core.objectives import check_weights
from spark_dl_ml._core.recipe import Recipe, check_precision
from spark_dl_ml._data.columns import (
    Arrays,
    Column,
    Shape,
    Shapes,
    TensorSpec,
    assemble_inputs,
    describe,
)
from spark_dl_ml._data.feed import Feed
from spark_dl_ml._data.manifest import Manifest, ValueRange, count_rows
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, suggest


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A network and columns that are known to work together."""

    network: Any
    feed: Feed
    heads: tuple[Head, ...]
    course: Course
    directions: dict[str, bool]
    """For each figure that `history` will have, whether greater is better."""


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    builder: Builder
    features: Features
    selection: Selection
    recipe: Recipe
    task: str

    def known_shapes(self) -> Shapes | None:
        """The row shapes, if a rehearsal is possible before any row is read."""
        shapes = {column.key: column.shape for column in self.selection.columns}
        for columns, shape in zip(self.features.entries, self.features.shapes or (), strict=False):
            if len(columns) == 1 and columns[0].shape is None:
                shapes[columns[0].key] = shape
        if self.features.preprocess:  # Only what it returns matters, which a few rows will show.
            shapes |= dict.fromkeys((column.key for column in self.features.columns), ())
        known = {key: shape for key, shape in shapes.items() if shape is not None}
        if len(known) < len(shapes) or self.selection.wants_moments:
            return None
        if "num_classes" in self.builder.needs and not all(
            label.num_classes or known[label.key] for label in self.selection.labels
        ):
            return None
        return known

    def run(self, sample: Arrays, manifest: Manifest | None) -> Plan:
        framework, labels = self.builder.framework, self.selection.labels
        features, sample = self.features.preprocessed(sample)
        shapes = shapes_of(sample)
        ranges = manifest.ranges if manifest else {}
        network, features = self._build(features, shapes, manifest or Manifest(()))
        with self.builder.seeded():  # Lazy layers draw their weights now.
            inputs, heads = match_inputs(framework, network, features, sample)

        untrained = _heads_for(labels, heads)
        trial = assemble_inputs(inputs, sample)
        objectives = framework.objectives(network, self.recipe, untrained, trial)
        float_type = framework.float_type(network)
        check_precision(self.recipe.precision, float_type)
        trained, choices, may_ignore = [], [], False
        for label, head, objective in zip(labels, untrained, objectives, strict=True):
            trained.append(objective.attach(head, label, self.task))
            choices.append(objective.align(trained[-1], label, shapes[label.key], float_type))
            if manifest:
                objective.check_values(trained[-1], choices[-1][0], ranges[label.key])
                may_ignore |= ranges[label.key].spans(objective.ignored_label)
        weight = None
        if column := self.selection.weight:
            weight = TensorSpec(columns=(column,), shape=(), dtype=float_type)
            if manifest:
                check_weights(column, ranges[column.key])

        def attempt(specs: tuple[TensorSpec, ...]) -> Plan:
            feed = Feed(
                inputs=inputs,
                labels=specs,
                weight=weight,
                shapes=shapes,
                preprocess=self.features.preprocess,
            )
            course = Course(
                recipe=self.recipe,
                heads=tuple(trained),
                rows=count_rows(manifest.train) if manifest else 1000 * self.recipe.batch_size,
                validates=self.selection.validates,
                example=feed.assemble({key: values[:1] for key, values in sample.items()}),
                equal_rows=weight is None and not may_ignore,
            )
            with self.builder.seeded():
                directions = framework.rehearse(network, course, feed.assemble(sample))
            by_key = {head.key: head for head in (*heads, *trained)}
            return Plan(
                network=network,
                feed=feed,
                heads=tuple(by_key.values()),
                course=course,
                directions=self._with_validation(directions),
            )

        def explain(specs: tuple[TensorSpec, ...]) -> str:
            pairs = "; ".join(
                f"output {list(head.shape or ())}, {describe(spec.columns)} as {spec.dtype} "
                f"{list(spec.shape)}"
                for head, spec in zip(trained, specs, strict=True)
            )
            return (
                f"A training step, the loss or a metric failed on a trial batch ({pairs} per row)."
            )

        return first_that_works(choices, attempt, explain)

    def _build(
        self, features: Features, shapes: Shapes, manifest: Manifest
    ) -> tuple[Any, Features]:
        """How many inputs a network takes shows only once it is built, for some grouping."""
        counts = [
            _count_classes(label, shapes[label.key], manifest.ranges.get(label.key))
            for label in self.selection.labels
        ]

        def build(features: Features) -> Any:
            facts: dict[str, Any] = {
                "input_shapes": [list(shape) for shape in features.input_shapes(shapes)],
                "num_classes": counts if len(counts) > 1 else counts[0],
            }
            if self.selection.wants_moments:
                facts["data_summary"] = self._summary(features, shapes, manifest, counts)
            return self.builder.build(facts)

        if not (features.can_join and {"input_shapes", "data_summary"} & self.builder.needs):
            return build(features), features
        try:
            network = build(features)
            if len(features.entries) in self.builder.framework.input_counts(network):
                return network, features
        except ConfigError as error:
            try:
                return build(features.joined()), features.joined()
            except ConfigError:
                raise error from error.__cause__
        features = features.fitted_to(self.builder.framework, network)
        return build(features), features

    def _summary(
        self, features: Features, shapes: Shapes, manifest: Manifest, counts: list[int]
    ) -> dict[str, Any]:
        labels = []
        for label, loss, count in zip(
            self.selection.labels, self.recipe.losses, counts, strict=True
        ):
            objective, shape = self.builder.framework.objective_of(loss), shapes[label.key]
            family: str = objective.family
            if family == "unknown":
                family = {"classification": "classes", "multilabel": "binary"}.get(
                    self.task, "values"
                )
            outputs = {"outputs": count if family == "classes" else prod(shape), "kind": family}
            described = summary.describe([label], shape, shapes, manifest.moments)
            labels.append(described | outputs | {"link": objective.link})
        pairs = zip(features.entries, features.input_shapes(shapes), strict=True)
        inputs = [summary.describe(*pair, shapes, manifest.moments) for pair in pairs]
        return {"inputs": inputs, "labels": labels}

    def _with_validation(self, directions: dict[str, bool]) -> dict[str, bool]:
        if self.selection.validates:
            directions = directions | {f"val_{name}": up for name, up in directions.items()}
        monitor = self.recipe.monitor
        if monitor not in directions and self.recipe.patience is not None:
            raise ConfigError(
                f"earlyStoppingMetric is {monitor!r}, which this fit does not compute. "
                f"{suggest(monitor, directions)} A metric must be listed in metrics."
            )
        return directions


def _heads_for(labels: Sequence[Column], heads: Sequence[Head]) -> list[Head]:
    """By name where the network's keys are the labels' names, and else in order."""
    by_key = {head.key: head for head in heads}
    if all(label.name in by_key and not label.name.isdigit() for label in labels):
        return [by_key[label.name] for label in labels]
    if len(heads) < len(labels):
        raise ConfigError(
            f"labelCols has {len(labels)} labels, but the model returns {len(heads)} outputs. "
            "Return a tuple or dict with one for each, or join the labels into one Vector."
        )
    return list(heads[: len(labels)])


def _count_classes(label: Column, shape: Shape, values: ValueRange | None) -> int:
    if label.num_classes:
        return label.num_classes
    if shape or values is None or values.fraction is not None:
        return prod(shape)
    return max(2, int(values.extremes[-1]) + 1)

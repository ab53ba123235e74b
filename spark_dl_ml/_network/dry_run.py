"""Builds the network on the driver and runs a few rows through all that training will use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from spark_dl_ml._core.config import TrainConfig, check_precision
from spark_dl_ml._core.framework import TrainSetup
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.objectives import Objective, check_weights
from spark_dl_ml._data.columns import Arrays, Shapes, TensorSpec, assemble_inputs, describe
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._loader.collator import Collator
from spark_dl_ml._network import fixed_batches, ignored
from spark_dl_ml._network.builder import NetworkBuilder
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.inputs import (
    InputMatch,
    first_that_works,
    match_inputs,
    output_shapes,
    resized,
    shapes_of,
)
from spark_dl_ml._network.labels import heads_for
from spark_dl_ml._network.sizing import NetworkSizer

# Stands for a length that no row has shown yet. Most convolutions and poolings can take it.
_SOME_LENGTH = 32


@dataclass(frozen=True, kw_only=True)
class TrainPlan:
    """A network and columns that are known to work together."""

    network: Any
    float_type: str
    collator: Collator
    heads: tuple[Head, ...]
    setup: TrainSetup
    directions: dict[str, bool | None]
    """For each figure that `history` will have, whether greater is better, if it says."""
    fixed_rows: int | None
    """The network's batch size, if it does not take just any."""
    warnings: list[str]


@dataclass(frozen=True)
class DryRun:
    """Tries a few rows on the driver, so that a mistake shows before any rank starts."""

    builder: NetworkBuilder
    features: Features
    selection: Selection
    config: TrainConfig
    task: str

    def known_shapes(self) -> Shapes | None:
        """Return the row shapes, if they allow a dry run before any row is read."""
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

    def rough_network(self) -> Any | None:
        """Build the network for made-up sizes, which is enough to show the types that it takes."""
        shapes = {
            column.key: (_SOME_LENGTH,) * (column.depth or 1)
            if column.shape is None
            else column.shape
            for column in self.selection.columns
        }
        with suppress(ConfigError, DataError):
            features = replace(self.features, shapes=None, types=None, preprocess=None)
            return self._sizing(shapes, None).build(features)[0]
        return None

    def run(self, sample: Arrays, manifest: Manifest | None) -> TrainPlan:
        framework, labels = self.builder.framework, self.selection.labels
        features, sample = self.features.preprocessed(sample)
        shapes = shapes_of(sample)
        sizing = self._sizing(shapes, manifest)
        network, match, objectives = self._build(sizing, features, sample)
        # Only the network that a builder returns can say which loss it was compiled with.
        if self.selection.wants_moments and _told(objectives) != _told(sizing.objectives):
            sizing = replace(sizing, objectives=objectives)
            network, match, objectives = self._build(sizing, features, sample)
        sample = resized(sample, match.rows)
        fixed_rows = self._fixed_rows(network, match, sample, manifest)

        float_type = framework.float_type(network)
        check_precision(self.config.precision, float_type)
        trained, choices, may_ignore, warnings = [], [], False, sizing.guesses
        entries = [spec.columns for spec in match.inputs]
        warnings += ignored.of_namesakes(entries, framework.parameter_names(network))
        untrained = heads_for(labels, match.heads)
        for label, head, objective in zip(labels, untrained, objectives, strict=True):
            trained.append(objective.attach(head, label, self.task))
            choices.append(objective.align(trained[-1], label, shapes[label.key], float_type))
            if manifest:
                values = manifest.ranges[label.key]
                objective.check_values(trained[-1], choices[-1][0], values)
                warnings += objective.doubts(head, choices[-1][0], values)
                may_ignore |= values.spans(objective.ignored_label)
        weight = None
        if column := self.selection.weight:
            weight = TensorSpec(columns=(column,), shape=(), dtype=float_type)
            if manifest:
                check_weights(column, manifest.ranges[column.key])

        def attempt(specs: tuple[TensorSpec, ...]) -> TrainPlan:
            collator = Collator(
                inputs=match.inputs,
                labels=specs,
                weight=weight,
                shapes=shapes,
                preprocess=self.features.preprocess,
            )
            setup = TrainSetup(
                config=self.config,
                heads=tuple(trained),
                rows=count_rows(manifest.train) if manifest else 1000 * self.config.batch_size,
                rows_are_known=manifest is not None,
                validates=self.selection.validates,
                example=collator.assemble(resized(sample, fixed_rows or 1)),
                equal_rows=weight is None and not may_ignore,
            )
            with self.builder.seeded():
                report = framework.dry_run(network, setup, collator.assemble(sample))
            held_out = report.directions if self.selection.validates else {}
            by_key = {head.key: head for head in (*match.heads, *trained)}
            return TrainPlan(
                network=network,
                float_type=float_type,
                collator=collator,
                heads=tuple(by_key.values()),
                setup=setup,
                directions=report.directions | {f"val_{n}": up for n, up in held_out.items()},
                fixed_rows=fixed_rows,
                warnings=warnings + report.warnings,
            )

        def explain(specs: tuple[TensorSpec, ...], error: str) -> str:
            pairs = "; ".join(
                f"output {list(head.shape or ())}, {describe(spec.columns)} as {spec.dtype} "
                f"{list(spec.shape)}"
                for head, spec in zip(trained, specs, strict=True)
            )
            return (
                f"A training step, the loss or a metric failed on a trial batch ({pairs} per row). "
                + error
            )

        return first_that_works(choices, attempt, explain)

    def _sizing(self, shapes: Shapes, manifest: Manifest | None) -> NetworkSizer:
        return NetworkSizer(
            builder=self.builder,
            labels=self.selection.labels,
            objectives=list(map(self.builder.framework.objective_of, self.config.losses)),
            task=self.task,
            shapes=shapes,
            manifest=manifest or Manifest(()),
        )

    def _build(
        self, sizing: NetworkSizer, features: Features, sample: Arrays
    ) -> tuple[Any, InputMatch, list[Objective]]:
        framework, usual = self.builder.framework, fixed_batches.usual_rows(self.config)
        network, features = sizing.build(features)
        with self.builder.seeded():  # Lazy layers draw their weights now.
            match = match_inputs(framework, network, features, sample, usual)
        heads = heads_for(self.selection.labels, match.heads)
        trial = assemble_inputs(match.inputs, resized(sample, match.rows))
        return network, match, framework.objectives(network, self.config, heads, trial)

    def _fixed_rows(
        self, network: Any, match: InputMatch, sample: Arrays, manifest: Manifest | None
    ) -> int | None:
        def takes(rows: int) -> bool:
            inputs = assemble_inputs(match.inputs, resized(sample, rows))
            with self.builder.seeded():
                shapes = output_shapes(self.builder.framework, network, inputs) or {}
            return shapes.get(match.heads[0].key) == (rows, *(match.heads[0].shape or ()))

        if match.rows != fixed_batches.usual_rows(self.config) or takes(match.rows + 1):
            return None
        if manifest:
            fixed_batches.check_all_fit(self.config, manifest, takes)
        return match.rows


def _told(objectives: Sequence[Objective]) -> list[tuple[str, str | None]]:
    return [(each.family, each.link) for each in objectives]

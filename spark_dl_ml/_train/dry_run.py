"""Builds the network on the driver and runs a few rows through all that training will use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from spark_dl_ml._data.columns import Arrays, Column, Shapes
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.inputs import adapted_for_fit, shapes_of
from spark_dl_ml._network.targets import Targets
from spark_dl_ml._train.builder import NetworkBuilder
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.planner import Planner, TrainPlan
from spark_dl_ml._train.sizing import NetworkSizer

# Stands for a length that no row has shown yet. Most convolutions and poolings can take it.
_SOME_LENGTH = 32


@dataclass(frozen=True)
class DryRun:
    """Tries a few rows on the driver, so that a mistake shows before any rank starts."""

    builder: NetworkBuilder
    features: Features
    selection: Selection
    targets: Targets
    config: TrainConfig
    task: str
    input_facts: Sequence[dict[str, Any]] = ()
    """What an `EncodeTable` adds to each input's entry in `data_summary`."""

    def known_shapes(self) -> Shapes | None:
        """Return the row shapes, if they allow a dry run before any row is read."""
        shapes = {column.key: column.shape for column in self.selection.columns}
        for columns, shape in zip(self.features.entries, self.features.shapes or (), strict=False):
            if len(columns) == 1 and columns[0].shape is None:
                shapes[columns[0].key] = shape
        if self.features.preprocess:  # Only what it returns matters, which a few rows will show.
            shapes |= dict.fromkeys((column.key for column in self.features.preprocess.columns), ())
        known = {key: shape for key, shape in shapes.items() if shape is not None}
        if len(known) < len(shapes) or self.selection.wants_moments or self.selection.wants_profile:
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
            return self._sizing(self.selection.labels, shapes, None).build(features)[0]
        return None

    def run(self, sample: Arrays, manifest: Manifest | None) -> TrainPlan:
        preprocess, features = self.features.preprocess, self.features
        made, results = preprocess.try_out(sample) if preprocess else ((), {})
        labels, weight = self.targets.resolve(made, self.config.step)
        if preprocess:
            taken = {column.key for column in (*labels, weight) if column}
            features = features.made_of([each for each in made if each.key not in taken])
        sample = sample | results
        sizing = self._sizing(labels, shapes_of(sample), manifest)
        network, grouped, stored_type = self._build(sizing, features)
        self.features.check_preprocessed_order(self.builder.framework, network, made)
        if preprocess and (own := adapted_for_fit(preprocess, network)) is not preprocess:
            preprocess, sample = own, sample | own.try_out(sample)[1]
        planner = Planner(
            builder=self.builder,
            config=replace(self.config, losses=self._losses(labels)),
            task=self.task,
            labels=labels,
            weight=weight,
            class_weight=self.targets.class_weight,
            preprocess=preprocess,
            validates=self.selection.validates,
            sample=sample,
            manifest=manifest,
            feature_keys=[column.key for column in features.columns],
            stored_type=stored_type,
        )
        if not labels or self.builder.framework.takes_whole_batch(network, self.config):
            sizing.check_kinds()
            return planner.for_a_step(network, grouped)
        match, objectives = planner.match(network, grouped)
        # Only the network that a builder returns can say which loss it was compiled with.
        if self.selection.wants_moments and _told(objectives) != _told(sizing.objectives):
            sizing = replace(sizing, objectives=objectives)
            network, grouped, _ = self._build(sizing, features)
            match, objectives = planner.match(network, grouped)
        sizing.check_kinds()
        return planner.for_losses(network, match, objectives)

    def _build(self, sizing: NetworkSizer, features: Features) -> tuple[Any, Features, str]:
        """Return the network to train, its grouping of the columns, and the type it came in."""
        network, grouped = sizing.build(features)
        stored_type = self.builder.framework.float_type(network)
        self.builder.widen(network)
        return network, grouped, stored_type

    def _losses(self, labels: Sequence[Column]) -> tuple[Any, ...]:
        """Return a loss for each label. Only a loss of the user's own has optional labels."""
        given = self.config.losses
        return given if len(given) == len(labels) else (None,) * len(labels)

    def _sizing(
        self, labels: Sequence[Column], shapes: Shapes, manifest: Manifest | None
    ) -> NetworkSizer:
        return NetworkSizer(
            builder=self.builder,
            labels=labels,
            objectives=list(map(self.builder.framework.objective_of, self._losses(labels))),
            task=self.task,
            shapes=shapes,
            manifest=manifest or Manifest(()),
            input_facts=self.input_facts,
        )


def _told(objectives: Sequence[Objective]) -> list[tuple[str, str | None]]:
    return [(each.family, each.link) for each in objectives]


# A thread is worth waking for about this many multiply-adds of one layer, or 0.1 ms of a core.
_PER_THREAD = 2_000_000


def useful_threads(framework: TrainingFramework, plan: TrainPlan) -> int:
    config, example = plan.setup.config, plan.setup.example
    rows = min(config.batch_size, plan.setup.rows) / config.workers / config.accumulation_steps
    layers: Sequence[int] = framework.multiply_adds(plan.network, example.inputs) or [0]
    return max(1, int(fmean(layers) * rows / max(1, example.rows) / _PER_THREAD))

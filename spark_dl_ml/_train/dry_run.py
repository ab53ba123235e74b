"""Builds the network on the driver and runs a few rows through all that training will use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spark_dl_ml._data.columns import Arrays, Column, Shapes
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.features import Features, narrow, narrow_features
from spark_dl_ml._network.hugging_face import MADE_LABELS
from spark_dl_ml._network.inputs import adapted, shapes_of
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.planner import Planner, TrainPlan
from spark_dl_ml._train.sizing import NetworkBuilder, NetworkSizer


@dataclass(frozen=True, kw_only=True)
class Targets:
    labels: Mapping[str, Column | None]
    """The labels by name, with None for one that `preprocess` is to make."""
    weight: tuple[str, Column | None] | None
    problems: Mapping[str, str]
    """For each one that is to be made, why its column cannot serve."""
    are_optional: bool
    """Whether no label was named, and the step or the network may do without."""
    class_weight: Any

    def resolve(self, made: Sequence[Column], step: Any) -> tuple[list[Column], Column | None]:
        """Return the labels and the weight, given the results of `preprocess`."""
        left = {each.keyword: replace(each, name=each.keyword) for each in made if each.keyword}
        given, labels = dict(self.labels), []
        if step == "model" and self.are_optional and MADE_LABELS in left:
            given = {}  # A column that only happens to be called "label".
        for name, column in given.items():
            column = column or left.pop(name, None)
            if column is None and len(given) == 1:
                column = left.pop(MADE_LABELS, None)
            if column is None and not self.are_optional:
                raise self._not_made(name, made)
            labels += [column] if column else []
        if step is not None and MADE_LABELS in left:
            labels.append(left[MADE_LABELS])
        if self.weight is None:
            return labels, None
        name, column = self.weight
        if column is None and name not in left:
            raise self._not_made(name, made)
        return labels, column or left[name]

    def _not_made(self, name: str, made: Sequence[Column]) -> DataError:
        keys = [each.keyword for each in made if each.keyword]
        found = f"it returns {keys}" if keys else "it returns no dict"
        return DataError(f"{self.problems[name]} Or have preprocess return {name!r}: {found}.")


@dataclass(frozen=True)
class DryRun:
    """What the Params ask for. Trying it shows a mistake before any rank starts."""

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

    def network_without_rows(self) -> Any | None:
        """Return the network for `narrowed_for`, if it matters and needs no facts of the rows."""
        builder = self.builder
        if builder.framework.is_network(builder.model):
            return builder.model
        has_doubles = any(column.dtype == "float64" for column in self.selection.columns)
        return builder.build({}) if has_doubles and not builder.needs else None

    def narrowed_for(self, network: Any | None) -> "DryRun":
        """Have doubles staged as float32, at half the cost, except where the network needs more.

        That is where it takes doubles or integers. Without a network, all count as float32.
        """
        framework, features, selection = self.builder.framework, self.features, self.selection
        float_type, declared, inputs = "float32", [], features
        if network is not None:
            float_type = framework.float_type(network)
            if not framework.takes_whole_batch(network, self.config):
                inputs = features.fitted_to(framework, network)
                declared = framework.declared_inputs(network, len(inputs.entries))
        by_key = {c.key: c for c in narrow_features(inputs, float_type, declared).columns}
        entries = tuple(tuple(by_key[column.key] for column in entry) for entry in features.entries)
        features = replace(features, entries=entries)
        selection = replace(
            selection,
            features=features.columns,
            labels=tuple(narrow(label, float_type) for label in selection.labels),
            weight=selection.weight and narrow(selection.weight, float_type),
        )
        return replace(self, features=features, selection=selection)

    def run(self, sample: Arrays, manifest: Manifest | None) -> TrainPlan:
        """Build the network and plan its fit. There is no `manifest` before staging."""
        framework, features = self.builder.framework, self.features
        preprocess = features.preprocess
        made, results = preprocess.try_out(sample) if preprocess else ((), {})
        labels, weight = self.targets.resolve(made, self.config.step)
        if preprocess:
            taken = {column.key for column in (*labels, weight) if column}
            features = features.made_of([each for each in made if each.key not in taken])
        sample, losses = sample | results, self.config.losses
        if len(losses) != len(labels):  # Labels are optional only beside a loss of the user's own.
            losses = (None,) * len(labels)

        sizer = NetworkSizer(
            builder=self.builder,
            labels=labels,
            objectives=list(map(framework.objective_of, losses)),
            task=self.task,
            shapes=shapes_of(sample),
            manifest=manifest or Manifest(()),
            input_facts=self.input_facts,
        )
        network, grouped = sizer.build(features)
        stored_type = framework.float_type(network)
        self.builder.widen(network)
        self.features.check_preprocessed_order(framework, network, made)
        if preprocess:
            preprocess = adapted(preprocess, lambda: network)
            if not preprocess.may_pad:
                raise ConfigError(
                    "A fit pads its batches, but preprocess has mayPad=False for this network. "
                    "For a decoder's classifier under prompt tuning, use LoRA instead."
                )
            if preprocess is not self.features.preprocess:
                sample = sample | preprocess.try_out(sample)[1]

        planner = Planner(
            builder=self.builder,
            network=network,
            config=replace(self.config, losses=losses),
            task=self.task,
            labels=labels,
            weight=weight,
            class_weight=self.targets.class_weight,
            preprocess=preprocess,
            validates=self.selection.validates,
            sample=sample,
            manifest=manifest,
            features=features,
            stored_type=stored_type,
        )
        if not labels or framework.takes_whole_batch(network, self.config):
            sizer.check_kinds()
            return planner.for_a_step(grouped)
        match, objectives = planner.match(grouped)
        # Only the network that a builder returns can say which loss it was compiled with.
        if self.selection.wants_moments and _kinds(objectives) != _kinds(sizer.objectives):
            sizer = replace(sizer, objectives=objectives)
            network, grouped = sizer.build(features)
            self.builder.widen(network)
            planner = replace(planner, network=network)
            match, objectives = planner.match(grouped)
        sizer.check_kinds()
        return planner.for_losses(match, objectives)


def _kinds(objectives: Sequence[Objective]) -> list[tuple[str, str | None]]:
    return [(each.family, each.link) for each in objectives]

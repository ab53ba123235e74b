"""Fits a built network's inputs and outputs to the columns, and tries a step on a sample batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from statistics import fmean
from typing import Any

import numpy as np

from spark_dl_ml._data.collator import Collator, as_given_to_a_step
from spark_dl_ml._data.columns import Arrays, Column, TensorSpec, map_inputs
from spark_dl_ml._data.manifest import Manifest, ValueRange, count_rows
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._errors import ConfigError, DataError, outline
from spark_dl_ml._network import inputs
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import check_precision
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.inputs import InputMatch, Specs, first_that_works, resized, shapes_of
from spark_dl_ml._train.class_weights import weights_by_class
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.objectives import Objective, check_weights, label_types, target_type
from spark_dl_ml._train.sizing import NetworkBuilder
from spark_dl_ml._train.trainer import TrainSetup

# The trial rows are multiplied by each of these, which drives an unbounded output beyond 0 to 1.
_MAGNIFICATIONS = (1, 1e3, -1e3)
# A thread is worth waking for about this many multiply-adds of one layer, or 0.1 ms of a core.
_PER_THREAD = 2_000_000


@dataclass(frozen=True, kw_only=True)
class TrainPlan:
    """A network and columns that are known to work together."""

    network: Any
    float_type: str
    input_settings: list[Any]
    """What tells this fit's inputs from another's, for a checkpoint."""
    collator: Collator
    sample: Arrays
    heads: tuple[Head, ...]
    setup: TrainSetup
    directions: dict[str, bool | None]
    """For each figure that `history` will have, whether greater is better, if it says."""
    fixed_rows: int | None = None
    """The network's batch size, if it does not take just any."""
    warnings: list[str]

    @property
    def made_targets(self) -> list[str]:
        """The results of `preprocess` that are no inputs."""
        targets = self.collator.specs[len(self.collator.inputs) :]
        return [spec.columns[0].name for spec in targets if spec.columns[0].kind == "made"]

    def useful_threads(self, framework: TrainingFramework) -> int:
        """Estimate how many threads a rank's share of a step keeps busy."""
        config, example = self.setup.config, self.setup.example
        rows = min(config.batch_size, self.setup.rows) / config.workers / config.accumulation_steps
        layers: Sequence[int] = framework.multiply_adds(self.network, example.inputs) or [0]
        return max(1, int(fmean(layers) * rows / max(1, example.rows) / _PER_THREAD))


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans one fit, either `for_losses` or `for_a_step`."""

    builder: NetworkBuilder
    network: Any
    config: TrainConfig
    task: str
    labels: Sequence[Column]
    weight: Column | None
    class_weight: Any
    preprocess: Preprocess | None
    validates: bool
    sample: Arrays
    """A few rows, with what `preprocess` makes of them."""
    manifest: Manifest | None
    features: Features
    """The columns, or the results of `preprocess`, in the order of the Params."""
    stored_type: str
    """The network's float type before it was widened."""

    @property
    def framework(self) -> TrainingFramework:
        return self.builder.framework

    def match(self, features: Features) -> tuple[InputMatch, list[Objective]]:
        """Find the form in which the network takes the features, and each label's objective."""
        framework, network, usual = self.framework, self.network, _usual_rows(self.config)
        with self.builder.seeded():  # Lazy layers draw their weights now.
            match = inputs.match_inputs(framework, network, features, self.sample, usual)
        heads = _heads_for(self.labels, match.heads)
        return match, framework.objectives(network, self.config, heads, match.batch())

    def for_losses(self, match: InputMatch, objectives: list[Objective]) -> TrainPlan:
        """Plan a fit in which each label's loss compares it with one of the network's outputs."""
        shapes, fixed_rows = self._label_shapes(), self._fixed_rows(match)
        trained, choices, may_ignore = [], [], False
        untrained = _heads_for(self.labels, match.heads)
        for label, head, objective in zip(self.labels, untrained, objectives, strict=True):
            trained.append(objective.attach(head, label, self.task))
            choices.append(
                objective.align(trained[-1], label, shapes[label.key], self._target_type)
            )
            if self.config.label_shapes and objective.family == "unknown":
                choices[-1] = [replace(each, shape=shapes[label.key]) for each in choices[-1]]
            if values := self._values(label):
                objective.check_values(trained[-1], choices[-1][0], values)
                may_ignore |= label.kind == "made" or values.spans(objective.ignored_label)
            if self.manifest and objective.link == "probabilities" and head.link is None:
                self._check_bounded(match, head, objective)

        attempt = partial(self._try, match, trained, may_ignore=may_ignore, fixed_rows=fixed_rows)
        outputs = f"\nThe model's outputs have row shapes {[list(h.shape or ()) for h in trained]}."
        return first_that_works(choices, attempt, "A training step, the loss or a metric", outputs)

    def for_a_step(self, features: Features) -> TrainPlan:
        """Plan a fit whose step gets the whole batch. The network may have no output of its own."""
        framework, network, shapes = self.framework, self.network, self._label_shapes()
        name = "trainStep" if callable(self.config.step) else "The model's own step"
        if self.config.step == "model" and self.preprocess:
            self.preprocess.check(network)
        if not framework.takes_by_name(network, [each.name for each in features.columns]):
            if self.config.step == "model":
                features = features.by_parameters(framework, network)
            features.check_order(framework, network, name)

        def with_inputs(specs: Specs) -> TrainPlan:
            match, trained = self._outputs(specs)
            tasks = [head.task for head in trained] or [self.task] * len(self.labels)
            choices = [
                label_types(label, shapes[label.key], task, self._target_type)
                for label, task in zip(self.labels, tasks, strict=True)
            ]
            for label, head, (spec, _) in zip(self.labels, trained, choices, strict=False):
                if values := self._values(label):
                    Objective(name=name, family="unknown").check_values(head, spec, values)

            def show(labels: Specs) -> str:
                batch = self._collator(match, trained, labels).assemble(self.sample)
                return outline(as_given_to_a_step(batch.arrays, self._keys(match)))

            attempt = partial(self._try, match, trained, may_ignore=True)
            advice = "\nIf it takes no label, set labelCol to ''." if self.labels else ""
            return first_that_works(choices, attempt, name, advice, show)

        return inputs.match_step(framework, network, features, self.sample, with_inputs, name)

    def _check_bounded(self, match: InputMatch, head: Head, objective: Objective) -> None:
        """Refuse an output that is taken for probabilities, has no sigmoid, and leaves 0 to 1."""
        predict = self.framework.predictor(self.framework.copy(self.network), "fp32")
        for factor in _MAGNIFICATIONS:
            try:
                with self.builder.seeded():
                    values = predict(map_inputs(partial(_times, factor), match.batch()))[head.key]
            except Exception:  # The network may refuse such rows.
                continue
            if ((values < -1e-6) | (values > 1 + 1e-6)).any():
                raise ConfigError(
                    f"Loss {objective.name} takes probabilities, but the model returns values from "
                    f"{np.nanmin(values):.3g} to {np.nanmax(values):.3g}. {objective.link_advice}"
                )

    def _outputs(self, specs: Specs) -> tuple[InputMatch, list[Head]]:
        """Return the network's outputs for these inputs, and the head that each label trains.

        There may be none, as only the step has to know how to call the network.
        """
        framework, network = self.framework, self.network
        names = [spec.columns[0].name for spec in specs if len(spec.columns) == 1]
        if len(names) == len(specs) and framework.takes_by_name(network, names):
            specs = tuple(
                replace(spec, columns=(replace(spec.columns[0], keyword=name),))
                for spec, name in zip(specs, names, strict=True)
            )
        match = InputMatch(specs, (), self.sample)
        with suppress(ConfigError, DataError), self.builder.seeded():
            if not self.config.preprocess_is_for_fit:  # Horovod's models call forward alone.
                is_raw = self.task in ("raw", "auto")
                network = framework.as_scored(network, "all" if is_raw else "hooks")
            match = inputs.match_choices(framework, network, [[s] for s in specs], self.sample)
        if not self.labels and self.task != "auto":
            match = replace(match, heads=tuple(replace(h, task=self.task) for h in match.heads))
        if not self.labels or len(match.heads) < len(self.labels):
            return match, []
        heads = _heads_for(self.labels, match.heads)
        objectives = framework.objectives(network, self.config, heads, match.batch())
        triples = zip(objectives, heads, self.labels, strict=True)
        return match, [each.attach(head, label, self.task) for each, head, label in triples]

    def _try(
        self,
        match: InputMatch,
        trained: list[Head],
        labels: Specs,
        may_ignore: bool,
        fixed_rows: int | None = None,
    ) -> TrainPlan:
        """Run a step with the labels in this form. `may_ignore` says a loss may skip some."""
        sample, float_type = match.sample, self.framework.float_type(self.network)
        check_precision(self.config.precision, float_type)
        collator = self._collator(match, trained, labels)
        by_class = None if collator.class_weights is None else (*collator.class_weights.tolist(),)
        is_weighted = self.config.weighs_metrics and bool(self.weight)
        config = replace(self.config, weighs_metrics=is_weighted, class_weights=by_class)
        if config.metrics and is_weighted and 0 in (by_class or ()):
            raise ConfigError(
                "classWeight gives a class the weight 0, which hides its rows' weightCol from the "
                "metrics. Give it a tiny weight, or filter its rows out."
            )
        rows = count_rows(self.manifest.train) if self.manifest else 1000 * config.batch_size
        setup = TrainSetup(
            config=config,
            heads=tuple(trained),
            rows=rows,
            rows_are_known=self.manifest is not None,
            validates=self.validates,
            example=collator.assemble(resized(sample, fixed_rows or 1)),
            equal_rows=not (self.weight or self.class_weight or may_ignore),
            preprocesses=self.preprocess is not None,
            label_names=tuple(label.name for label in self.labels),
            batch_keys=self._keys(match),
        )
        with self.builder.seeded():
            report = self.framework.dry_run(self.network, setup, collator.assemble(sample))
        held_out = report.directions if self.validates else {}
        by_key = {head.key: head for head in (*match.heads, *trained)}
        return TrainPlan(
            network=self.network,
            float_type=float_type,
            input_settings=self._input_settings(match),
            collator=collator,
            sample=sample,
            heads=tuple(by_key.values()),
            setup=replace(setup, traits=report.traits),
            directions=report.directions | {f"val_{n}": up for n, up in held_out.items()},
            fixed_rows=fixed_rows,
            warnings=report.warnings,
        )

    def _input_settings(self, match: InputMatch) -> list[Any]:
        """List the shapes, the types before widening, and the order if names have changed it."""
        framework, network, specs = self.framework, self.network, match.inputs
        stored = {framework.float_type(network): self.stored_type}
        settings: list[Any] = [
            (not s.varies and s.shape, stored.get(s.dtype, s.dtype)) for s in specs
        ]
        keys = [column.key for spec in specs for column in spec.columns]
        is_moved = keys != [column.key for column in self.features.columns]
        return settings + keys if is_moved and framework.parameter_names(network) else settings

    def _collator(self, match: InputMatch, trained: list[Head], labels: Specs) -> Collator:
        shapes = shapes_of(self.sample)
        weight = by_class = None
        if self.weight:
            weight = TensorSpec(columns=(self.weight,), shape=(), dtype=self._target_type)
            if self.manifest and self.weight.kind != "made":
                check_weights(self.weight, self.manifest.ranges[self.weight.key])
        if self.class_weight:
            by_class = weights_by_class(self.class_weight, self.labels, trained, self.manifest)
            by_class = by_class.astype(self._target_type)
        return Collator(
            inputs=match.inputs,
            labels=tuple(
                replace(spec, varies=label.kind == "made" and spec.shape == shapes[label.key])
                for spec, label in zip(labels, self.labels, strict=True)
            ),
            weight=weight,
            shapes=shapes,
            preprocess=self.preprocess,
            class_weights=by_class,
        )

    def _keys(self, match: InputMatch) -> tuple[str, ...] | None:
        """Name a batch's arrays, if a step gets them as a dict."""
        first = match.inputs[0].columns[0]
        if not (self.config.input_names or (first.kind == "made" and first.keyword)):
            return None
        names = self.config.input_names or [spec.columns[0].keyword or "" for spec in match.inputs]
        weight = [self.weight.name] if self.weight else ["weight"] * bool(self.class_weight)
        return (*names, *(label.name for label in self.labels), *weight)

    @property
    def _target_type(self) -> str:
        return target_type(self.framework.float_type(self.network))

    def _label_shapes(self) -> dict[str, tuple[int, ...]]:
        given = zip(self.labels, self.config.label_shapes or (), strict=False)
        return shapes_of(self.sample) | {label.key: shape for label, shape in given}

    def _values(self, column: Column) -> ValueRange | None:
        """Return a label's range. If `preprocess` makes it, only the sample's is known."""
        if self.manifest is None:
            return None
        if column.kind == "made":
            return ValueRange.of(self.sample[column.key])
        return self.manifest.ranges[column.key]

    def _fixed_rows(self, match: InputMatch) -> int | None:
        """Return the network's batch size, if it does not take just any.

        A fit is then refused if any of its batches would have a size that the network fails on.
        """
        config, head = self.config, match.heads[0]

        def takes(rows: int) -> bool:
            with self.builder.seeded():
                shapes = inputs.output_shapes(self.framework, self.network, match.batch(rows))
            return shapes.get(head.key) == (rows, *(head.shape or ()))

        if match.rows != _usual_rows(config) or takes(match.rows + 1):
            return None
        for held_out, total in self.manifest.totals.items() if self.manifest else ():
            steps = {min(total.rows, config.batch_size), total.rows % config.batch_size}
            sizes = {size for rows in steps for size in _micro_batches(rows, config)}
            if size := next(filterfalse(takes, sizes), None):
                raise ConfigError(
                    f"The model takes batches of {match.rows} rows, but not one of {size}, which "
                    f"{total.rows} {'validation' if held_out else 'training'} rows with batchSize "
                    f"{config.batch_size} would give it. Make the rows a multiple of batchSize, "
                    "and that a multiple of numWorkers times accumulationSteps."
                )
        return match.rows


def _heads_for(labels: Sequence[Column], heads: Sequence[Head]) -> list[Head]:
    """Give each label the output with its name. The others take the rest in order."""
    if len(heads) < len(labels):
        raise ConfigError(
            f"labelCols has {len(labels)} labels, but the model returns {len(heads)} outputs. "
            "Return a tuple or dict with one for each, or join the labels into one Vector."
        )
    by_key = {head.key: head for head in heads if not head.key.isdigit()}
    named = [by_key.get(label.name) for label in labels]
    rest = (head for head in heads if head not in named)
    return [head or next(rest) for head in named]


def _usual_rows(config: TrainConfig) -> int:
    """Count the rows that the network gets at once in a full step."""
    return max(_micro_batches(config.batch_size, config))


def _micro_batches(step_rows: int, config: TrainConfig) -> set[int]:
    """List the sizes of the batches that the network gets in a step of so many rows."""

    def parts(rows: int, count: int) -> set[int]:
        return {rows // count, -(-rows // count)} - {0}

    shares = parts(step_rows, config.parallelism.replicas(config.workers))
    return {size for share in shares for size in parts(share, config.accumulation_steps)}


def _times(factor: float, array: np.ndarray) -> np.ndarray:
    return array * factor if array.dtype.kind == "f" else array

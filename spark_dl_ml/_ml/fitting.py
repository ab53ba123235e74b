"""One fit as the driver sees it: rehearse, stage, rehearse on real rows, train."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import DataFrame

from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.progress import Progress
from spark_dl_ml._core.framework import PackedNetwork, Record
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.inputs import made_up_sample
from spark_dl_ml._core.rehearsal import Plan, Rehearsal
from spark_dl_ml._core.training import Job, State, train_rank
from spark_dl_ml._data.columns import TensorSpec
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.store import Store, temporary_store
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._ml import staging
from spark_dl_ml._ml.schema import narrow, narrow_features


@dataclass(frozen=True, kw_only=True)
class Fitted:
    network: PackedNetwork
    inputs: tuple[TensorSpec, ...]
    feature_keys: list[str]
    """The feature columns in the order that the Params gave."""
    heads: tuple[Head, ...]
    history: list[Record]


@dataclass(frozen=True, kw_only=True)
class Fit:
    dataset: DataFrame
    rehearsal: Rehearsal
    """With the columns in the types that the DataFrame has."""
    check_outputs: Callable[[tuple[Head, ...]], None]
    store_path: str | None
    verbose: int

    def run(self) -> Fitted:
        rehearsal = self._narrowed(self._rehearse_early())
        with temporary_store(self.store_path) as store:
            manifest, plan = self._stage_and_rehearse(rehearsal, store)
            # Only now may it have come out that the network wants doubles or integers.
            if (wider := self._narrowed(plan)).selection.is_wider_than(rehearsal.selection):
                manifest, plan = self._stage_and_rehearse(wider, store)
            return self._train(plan, manifest, store)

    def _rehearse_early(self) -> Plan | None:
        """Fail before staging, where the schema says enough for that."""
        rehearsal = self.rehearsal
        shapes = rehearsal.known_shapes()
        if shapes is None:
            return None
        try:
            plan = rehearsal.run(made_up_sample(rehearsal.selection.columns, shapes), None)
        except (ConfigError, DataError):
            # A network may reject made-up values and yet be right. Real rows settle it.
            sample = staging.first_rows(self.dataset, rehearsal.selection)
            if sample is None:
                return None
            try:
                plan = rehearsal.run(sample, None)
            except (ConfigError, DataError) as error:
                raise error from error.__cause__
        self.check_outputs(plan.heads)
        return plan

    def _narrowed(self, plan: Plan | None) -> Rehearsal:
        """The rehearsal with its columns in the types in which to stage them."""
        rehearsal, builder = self.rehearsal, self.rehearsal.builder
        network = plan.network if plan else builder.model
        features, selection = rehearsal.features, rehearsal.selection
        float_type, declared, inputs = "float32", [], features
        if builder.framework.is_network(network):
            float_type = builder.framework.float_type(network)
            inputs = features.fitted_to(builder.framework, network)
            declared = builder.framework.declared_inputs(network, len(inputs.entries))
        by_key = {c.key: c for c in narrow_features(inputs, float_type, declared).columns}
        entries = tuple(tuple(by_key[column.key] for column in entry) for entry in features.entries)
        features = replace(features, entries=entries)
        selection = replace(
            selection,
            features=features.columns,
            labels=tuple(narrow(label, float_type) for label in selection.labels),
            weight=selection.weight and narrow(selection.weight, float_type),
        )
        return replace(rehearsal, features=features, selection=selection)

    def _stage_and_rehearse(self, rehearsal: Rehearsal, store: Store) -> tuple[Manifest, Plan]:
        manifest = staging.stage(self.dataset, rehearsal.selection, store)
        plan = rehearsal.run(staging.staged_sample(manifest, store), manifest)
        self.check_outputs(plan.heads)
        return manifest, plan

    def _train(self, plan: Plan, manifest: Manifest, store: Store) -> Fitted:
        framework, recipe = self.rehearsal.builder.framework, plan.course.recipe
        job = Job(
            framework=framework.name,
            variant=framework.variant,
            sets_up_once=framework.sets_up_once,
            device=recipe.device,
            course=framework.pickler.dumps(plan.course, "A Param"),
            greater_is_better=plan.greater_is_better,
            feed=plan.feed,
            manifest=manifest,
            store=store,
            state=State(store.put("epoch-0", framework.pack(plan.network, {}))),
        )
        with closing(Progress(self.verbose, recipe.epochs, plan.course.rows)) as progress:
            spark = self.dataset.sparkSession
            state = launch(spark, recipe.workers, partial(train_rank, job), progress.receive)[0]
            assert state is not None
            progress.finish(list(state.history))
        files, float_type = store.get(state.network), framework.float_type(plan.network)
        return Fitted(
            network=PackedNetwork(framework.name, files, float_type),
            inputs=plan.feed.inputs,
            feature_keys=[column.key for column in self.rehearsal.features.columns],
            heads=plan.heads,
            history=list(state.history),
        )

"""Makes a fit ready on the driver: rehearse, stage, and rehearse on real rows."""

import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from spark_dl_ml._cluster import context, memory
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.inputs import made_up_sample, trial_sample
from spark_dl_ml._core.metrics import greater_is_better
from spark_dl_ml._core.rehearsal import Plan, Rehearsal
from spark_dl_ml._core.training import Job
from spark_dl_ml._data.locations import Location
from spark_dl_ml._data.store import Store
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._ml.recovery import Recovery
from spark_dl_ml._ml.schema import narrow, narrow_features
from spark_dl_ml._ml.sources import Rows, Source
from spark_dl_ml._ml.trial import Fitted, Trial
from spark_dl_ml._ml.workspace import Workspace
from spark_dl_ml._tracking.log import Log

_CHECKPOINT_SETTING = "spark.dlml.checkpointSeconds"


@dataclass(frozen=True, kw_only=True)
class Fit:
    source: Source
    rehearsal: Rehearsal
    """With the columns in the types that the DataFrame has."""
    check_outputs: Callable[[tuple[Head, ...]], None]
    store: Location | None
    placement: Placement
    recovery: Recovery

    @property
    def _shares_store(self) -> bool:
        return self.store is not None or context.shares_machine(self.source.spark)

    def prepare(self, workspace: Workspace, log: Log) -> Trial:
        self.recovery.check_early(workspace)
        with memory.giving_back():
            rehearsal = self._narrowed(self._network_before_staging())
        with memory.giving_back():
            return self._stage(rehearsal, workspace, log)

    def _stage(self, rehearsal: Rehearsal, workspace: Workspace, log: Log) -> Trial:
        store = workspace.store(self.store)

        def read_and_rehearse(rehearsal: Rehearsal) -> tuple[Rows, Plan]:
            rows = workspace.rows(
                self.source, rehearsal.selection, store if self._shares_store else None
            )
            return rows, self._rehearse_on(rows, rehearsal)

        rows, plan = read_and_rehearse(rehearsal)
        # Only now may it have come out that the network wants doubles or integers.
        if (wider := self._narrowed(plan.network)).selection.is_wider_than(rehearsal.selection):
            rows, plan = read_and_rehearse(wider)
        for warning in plan.warnings:
            warnings.warn(warning, stacklevel=2)
        log.note_data(self.source.schema.describe(rows.manifest.columns), rows.manifest)
        return self._trial(plan, rows, store.child(uuid.uuid4().hex).claim(), log, workspace)

    def _network_before_staging(self) -> Any:
        """One that shows whether doubles must stay doubles, where staging twice would cost much."""
        if plan := self._rehearse_early():
            return plan.network
        rehearsal, builder = self.rehearsal, self.rehearsal.builder
        if builder.framework.is_network(builder.model):
            return builder.model
        has_doubles = any(column.dtype == "float64" for column in rehearsal.selection.columns)
        if has_doubles and (not builder.needs or self.source.is_costly):
            return rehearsal.rough_network()
        return None

    def _rehearse_early(self) -> Plan | None:
        """Fail before staging, where the schema says enough for that."""
        rehearsal, selection = self.rehearsal, self.rehearsal.selection
        shapes, plan = rehearsal.known_shapes(), None
        if shapes is None:
            return None
        if selection.preprocess and self.source.is_costly:
            return None
        if not selection.preprocess:
            # A network may reject made-up values and yet be right. Then real rows settle it.
            with suppress(ConfigError, DataError):
                plan = rehearsal.run(made_up_sample(selection.columns, shapes), None)
        if plan is None and (first := self.source.first_rows(selection)):
            sieve = selection.preprocess if selection.drop_invalid else None
            if sample := trial_sample(first.table, selection.columns, first.shapes, sieve):
                plan = rehearsal.run(sample, None)
        if plan is not None:
            self.check_outputs(plan.heads)
            self._greater_is_better(plan)
        return plan

    def _narrowed(self, network: Any | None) -> Rehearsal:
        """The rehearsal with its columns in the types in which to stage them."""
        rehearsal, builder = self.rehearsal, self.rehearsal.builder
        features, selection = rehearsal.features, rehearsal.selection
        float_type, declared, inputs = "float32", [], features
        if network is not None:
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

    def _rehearse_on(self, rows: Rows, rehearsal: Rehearsal) -> Plan:
        manifest = rows.manifest
        sample = trial_sample(
            next(rows.read(manifest.train[:1])), manifest.columns, manifest.shapes
        )
        assert sample is not None
        plan = rehearsal.run(sample, manifest)
        self.check_outputs(plan.heads)
        return plan

    def _greater_is_better(self, plan: Plan) -> bool:
        recipe = self.rehearsal.recipe
        return recipe.patience is not None and greater_is_better(
            "earlyStoppingMetric", recipe.monitor, plan.directions, recipe.greater_is_better
        )

    def _trial(self, plan: Plan, rows: Rows, store: Store, log: Log, workspace: Workspace) -> Trial:
        framework, recipe = self.rehearsal.builder.framework, plan.course.recipe
        spark, recovery, deliver = self.source.spark, self.recovery, rows.deliver
        purpose: Any = "restarts" if recovery.restarts and self._shares_store else "pauses"
        job = Job(
            framework=framework.name,
            variant=framework.variant,
            sets_up_once=framework.sets_up_once,
            splits_weights=recipe.parallelism.splits_weights,
            device=recipe.device,
            course=framework.pickler.dumps(plan.course, "A Param"),
            greater_is_better=self._greater_is_better(plan),
            feed=plan.feed,
            manifest=rows.manifest,
            read=None if deliver else rows.read,
            store=store,
            network=store.put("initial", framework.pack(plan.network, {})),
            checkpoints=recovery.checkpoints(store, self.rehearsal, plan, rows.manifest, workspace),
            checkpoints_for="new drivers" if recovery.folder else purpose,
            checkpoint_seconds=context.seconds(spark, _CHECKPOINT_SETTING, 180),
        )
        columns = self.rehearsal.features.columns
        describe = partial(
            Fitted,
            inputs=plan.feed.inputs,
            feature_keys=[column.key for column in columns],
            fields=self.source.schema.describe(columns),
            heads=plan.heads,
            fixed_rows=plan.fixed_rows,
        )
        return Trial(
            spark=spark,
            job=job,
            placement=self.placement,
            epochs=recipe.epochs,
            restarts=recovery.restarts,
            shares_store=self._shares_store,
            deliver=partial(deliver, recipe) if deliver else None,
            directions=plan.directions,
            float_type=framework.float_type(plan.network),
            describe=describe,
            log=log,
        )

"""Makes a fit ready on the driver: rehearse, stage, and rehearse on real rows."""

import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.metrics import greater_is_better
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._fit.fit import Fit, Fitted
from spark_dl_ml._fit.recovery import Recovery
from spark_dl_ml._fit.workspace import Workspace
from spark_dl_ml._mlflow.fit_logger import FitLogger
from spark_dl_ml._network.dry_run import DryRun, TrainPlan
from spark_dl_ml._network.inputs import dummy_batch, sample_batch
from spark_dl_ml._schema.lookup import narrow, narrow_features
from spark_dl_ml._sources.source import Rows, Source
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.rank_main import TrainJob
from spark_dl_ml._worker import memory

_CHECKPOINT_SETTING = "spark.dlml.checkpointSeconds"


@dataclass(frozen=True, kw_only=True)
class FitChecks:
    source: Source
    rehearsal: DryRun
    """With the columns in the types that the DataFrame has."""
    check_outputs: Callable[[tuple[Head, ...]], None]
    store: Location | None
    placement: Placement
    recovery: Recovery

    @property
    def _shares_store(self) -> bool:
        return self.store is not None or context.shares_machine(self.source.spark)

    def prepare(self, workspace: Workspace, log: FitLogger) -> Fit:
        self.recovery.check_early(workspace)
        with memory.releasing_memory():
            rehearsal = self._narrowed(self._network_before_staging())
        with memory.releasing_memory():
            return self._stage(rehearsal, workspace, log)

    def _stage(self, rehearsal: DryRun, workspace: Workspace, log: FitLogger) -> Fit:
        store = workspace.store(self.store)

        def read_and_rehearse(rehearsal: DryRun) -> tuple[Rows, TrainPlan]:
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

    def _rehearse_early(self) -> TrainPlan | None:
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
                plan = rehearsal.run(dummy_batch(selection.columns, shapes), None)
        if plan is None and (first := self.source.first_rows(selection)):
            row_filter = selection.preprocess if selection.drop_invalid else None
            if sample := sample_batch(first.table, selection.columns, first.shapes, row_filter):
                plan = rehearsal.run(sample, None)
        if plan is not None:
            self.check_outputs(plan.heads)
            self._greater_is_better(plan)
        return plan

    def _narrowed(self, network: Any | None) -> DryRun:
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

    def _rehearse_on(self, rows: Rows, rehearsal: DryRun) -> TrainPlan:
        manifest = rows.manifest
        sample = sample_batch(
            next(rows.read(manifest.train[:1])), manifest.columns, manifest.shapes
        )
        assert sample is not None
        plan = rehearsal.run(sample, manifest)
        self.check_outputs(plan.heads)
        return plan

    def _greater_is_better(self, plan: TrainPlan) -> bool:
        config = self.rehearsal.config
        return config.patience is not None and greater_is_better(
            "earlyStoppingMetric", config.monitor, plan.directions, config.greater_is_better
        )

    def _trial(
        self, plan: TrainPlan, rows: Rows, store: FileStore, log: FitLogger, workspace: Workspace
    ) -> Fit:
        framework, config = self.rehearsal.builder.framework, plan.setup.config
        spark, recovery, deliver = self.source.spark, self.recovery, rows.deliver
        purpose: Any = "restarts" if recovery.restarts and self._shares_store else "pauses"
        job = TrainJob(
            framework=framework.name,
            variant=framework.variant,
            needs_own_process=framework.needs_own_process,
            splits_weights=config.parallelism.splits_weights,
            device=config.device,
            setup=framework.pickler.dumps(plan.setup, "A Param"),
            greater_is_better=self._greater_is_better(plan),
            collator=plan.collator,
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
            inputs=plan.collator.inputs,
            feature_keys=[column.key for column in columns],
            fields=self.source.schema.describe(columns),
            heads=plan.heads,
            fixed_rows=plan.fixed_rows,
        )
        return Fit(
            spark=spark,
            job=job,
            placement=self.placement,
            epochs=config.epochs,
            restarts=recovery.restarts,
            shares_store=self._shares_store,
            deliver=partial(deliver, config) if deliver else None,
            directions=plan.directions,
            float_type=framework.float_type(plan.network),
            describe=describe,
            log=log,
        )

"""One fit on the driver, from top to bottom: `check`, `stage`, `launch`, `collect`."""

import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from spark_dl_ml._cluster import context, executors
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.progress import ProgressBar
from spark_dl_ml._data.columns import describe
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import Cancelled, SlotsLost, TrainingError, WorkerLost, warn
from spark_dl_ml._log import log, phase
from spark_dl_ml._ml.exporting import describe_inputs
from spark_dl_ml._ml.fit import checks, encoding, from_params
from spark_dl_ml._ml.fit.identity import FitIdentity
from spark_dl_ml._ml.fit.recovery import Recovery, next_attempt, wait_for_cancelled_workers
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.fit.tracking import FitLogger
from spark_dl_ml._ml.fit.transport import Transport
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.outputs import predict_step_of
from spark_dl_ml._ml.params.groups import EstimatorParams
from spark_dl_ml._network.framework import PackedNetwork
from spark_dl_ml._network.heads import task_heads
from spark_dl_ml._network.inputs import sample_batch
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.dry_run import DryRun
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.job import TrainJob, TrainResult
from spark_dl_ml._train.planner import TrainPlan
from spark_dl_ml._train.rank_main import train_rank
from spark_dl_ml._train.trainer import EpochRecord
from spark_dl_ml._worker import memory
from spark_dl_ml._worker.channel import Message, Receiver

M = TypeVar("M", bound=NetworkModel)

# In a shorter time, most communication is only the wait for the first step.
_LEAST_SECONDS = 2


class Fit:
    """Each phase builds on those above it. Only `launch` may be repeated, after a pause.

    Once it is staged its weights are in the store, so that the driver can hold many fits.
    """

    def __init__(
        self, params: EstimatorParams, source: Source, workspace: Workspace, logger: FitLogger
    ) -> None:
        self.params, self.source, self.logger = params, source, logger
        self.result = TrainResult()
        self._workspace = workspace
        self._recovery: Recovery | None = None  # Only with checkpointPath.

    @property
    def workers(self) -> int:
        return self._placement.workers

    @property
    def history(self) -> list[EpochRecord]:
        return list(self.result.history)

    @property
    def has_ended(self) -> bool:
        return self.result.network is not None

    @phase("check")
    @memory.releasing_memory()
    def check(self, framework: TrainingFramework, grid_point: list[Any] | None) -> None:
        """Refuse Params, columns, a cluster or a network that cannot work."""
        source, spark, workspace = self.source, self.source.spark, self._workspace
        params, self._unusable_columns = encoding.with_table_columns(self.params, source.schema)
        self._dry_run = dry_run = from_params.dry_run_of(params, framework, source)
        self._predict_step = predict_step_of(params, framework)

        config, cores = dry_run.config, params.getCoresPerWorker()
        interface, timeout = params.getNetworkInterface(), params.getTimeout()
        self._placement = Placement(config.workers, config.device, interface, timeout, cores)
        checks.check_device(source.engine.shares_machine, framework, config)
        workspace.check(source.engine, self._placement, framework.packages)
        self._store_path = from_params.store_path_of(params, spark)
        folder = from_params.checkpoint_path_of(params, spark)
        checks.warn_of_unused_params(params, config, source.location, self._store_path, folder)
        self._checkpoint_seconds = context.seconds(spark, "spark.dlml.checkpointSeconds", 180)
        executors.resources_of(spark)  # It refuses a bad setting.
        if folder:
            self._recovery = Recovery(folder, FitIdentity(params, dry_run), grid_point, workspace)

        # `_narrowed` is the dry run with its columns in the types in which to stage them.
        self._narrowed = dry_run.narrowed_for(None)
        # The dry run after staging is enough if another fit of a search has staged the same rows.
        if not workspace.has_staged(source, self._narrowed.selection):
            if plan := checks.plan_before_staging(dry_run, source):
                checks.check_outputs(self.params, source.schema, dry_run, plan, self._predict_step)
            network = plan.network if plan else dry_run.network_without_rows()
            self._narrowed = dry_run.narrowed_for(network)

    @phase("stage")
    @memory.releasing_memory()
    def stage(self) -> None:
        """Put the rows and the starting weights where ranks get them, and make the ranks' job."""
        params, source, recovery = self.params, self.source, self._recovery
        self._transport = transport = self._workspace.transport(source.engine, self._store_path)
        dry_run, plan = self._stage_and_plan(self._narrowed)
        # A network that is built from facts of the rows shows only now which types it takes.
        wider = self._dry_run.narrowed_for(plan.network)
        if wider.selection.is_wider_than(self._narrowed.selection):
            log.info("The rows are staged again, since the network needs them as doubles")
            dry_run, plan = self._stage_and_plan(wider)
        plan = checks.check_outputs(params, source.schema, dry_run, plan, self._predict_step)

        framework, config = dry_run.builder.framework, plan.setup.config
        manifest = self._rows.manifest
        for warning in plan.warnings:
            warn(warning)
        _log_plan(plan, manifest, transport)
        self.logger.params.update(epochs=config.epochs, batchSize=config.batch_size)

        store = transport.store.child(uuid.uuid4().hex).claim()
        checkpoints = recovery.checkpoints_of(plan, manifest) if recovery else None
        restarts = params.getMaxRestarts() and transport.is_shared
        self._job = TrainJob(
            framework=framework.name,
            variant=framework.variant,
            initializes_once=framework.initializes_once,
            owns_loop=framework.owns_loop,
            parallelism=config.parallelism,
            device=config.device,
            would_gain_from_bfloat16=(config.precision, plan.float_type) == ("fp32", "float32"),
            setup=framework.pickler.dumps(plan.setup, "A Param"),
            shuffle_seed=config.seed if config.shuffle else None,
            collator=plan.collator,
            totals=manifest.totals,
            store=store,
            network=store.put("initial", framework.pack(plan.network, {})),
            checkpoints=checkpoints or CheckpointFolder(store),
            checkpoints_for="new drivers" if recovery else "restarts" if restarts else "pauses",
            checkpoint_seconds=self._checkpoint_seconds,
        )
        with dry_run.builder.seeded():
            self._threads = plan.useful_threads(framework)
        if framework.initializes_once:  # Fewer threads are not worth a new process.
            self._threads = max(self._threads, executors.task_cores(source.spark))
        self._dry_run, self.plan = dry_run, replace(plan, network=None, sample={})

    def _stage_and_plan(self, dry_run: DryRun) -> tuple[DryRun, TrainPlan]:
        """Stage the rows. Return the dry run with all that they have settled, and its plan."""
        self._rows = self._workspace.rows(self.source, dry_run.selection, self._transport)
        manifest, warnings = self._rows.manifest, list[str]()
        if dry_run.selection.wants_profile:
            dry_run, manifest, warnings = encoding.learn(
                self.params, self.source.schema, dry_run, manifest, self._unusable_columns
            )
        config = self.params._sized_for(dry_run.config, count_rows(manifest.train))
        dry_run, first = replace(dry_run, config=config), next(self._rows.read(manifest.train[:1]))
        sample = sample_batch(first, manifest.columns, manifest.shapes)
        assert sample is not None
        plan = dry_run.run(sample, manifest)
        return dry_run, replace(plan, warnings=warnings + plan.warnings)

    @phase("launch")
    def launch(self, until: int | None = None, verbose: int = 0) -> None:
        """Train to the end, or for a search pause after epoch `until`."""

        def receive(message: Message) -> None:
            if "log" in message:
                return log.info("%s", message["log"])
            if "epoch" in message and "partial" not in message:
                self.logger.log_epochs([message])
            bar.receive(message)

        epochs, manifest = self.plan.setup.config.epochs, self._rows.manifest
        self.logger.begin(self.source.schema, manifest)
        with closing(ProgressBar(verbose, epochs, count_rows(manifest.train))) as bar:
            try:
                self.result = self._launch_with_restarts(until, receive)
            except BaseException as error:
                self.logger.end("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            if advice := advice_on_workers(self.history, self.workers):
                bar.receive({"hint": advice})
            bar.finish(self.history)
        self.logger.log_epochs(self.history)
        if self.has_ended:
            self.logger.end("FINISHED")

    def _launch_with_restarts(self, until: int | None, receive: Receiver) -> TrainResult:
        engine, restarts, most = self.source.engine, 0, self.params.getMaxRestarts()
        while True:
            job = next_attempt(self._job, self.workers, self.plan.setup.config.epochs, until)
            self._job, fits = job, self._workspace.fits_that_share_spark
            if self._recovery:
                self._recovery.begin()
            wants_all = job.preprocesses_in_threads
            wide = engine.with_spare_cores(self._placement, self._threads, fits, wants_all)
            try:
                by_rank = self._transport.launch(train_rank, job, self._rows, wide, receive)
                return TrainResult.merged(by_rank)
            except (KeyboardInterrupt, Cancelled):
                if self._recovery:
                    wait_for_cancelled_workers()
                raise
            except WorkerLost as lost:
                restarts += not isinstance(lost, SlotsLost)
                if restarts > most:
                    problem = f"{lost.args[0]} Gave up after {most} restarts (maxRestarts)."
                    raise TrainingError(problem, lost.rank, lost.traceback) from lost.__cause__
                self._placement = engine.after_losing(self._placement, lost)
                warn(f"Training restarts on {self.workers} worker(s). {lost.args[0][:300]}")

    @phase("collect")
    def collect(self, model_class: type[M]) -> M:
        """Take the trained weights out of the store, empty it, and make the Model."""
        kept = self.logger.logged.kept_epoch = self.result.kept_epoch
        log.info("The weights are those of epoch %d of %d", kept, len(self.history))
        store, framework = self._job.store, self._dry_run.builder.framework
        stored = framework.completed(
            store.get(self.result.network or {}), partial(store.get, self._job.network)
        )
        files = {name: lazy_files.keep(name, content) for name, content in stored.items()}
        store.discard(store.names())
        self.finish()
        return self._model(model_class, PackedNetwork(framework.name, files, self.plan.float_type))

    def _model(self, model_class: type[M], network: PackedNetwork) -> M:
        # As in MLlib, the shared uid lets a map of the estimator's Params apply to the model.
        model = self.params._copyValues(model_class()._resetUid(self.params.uid))
        plan, features, inputs = self.plan, self._dry_run.features, self.plan.collator.inputs
        given_labels = [column.name for column in self._dry_run.selection.for_preprocess]
        model._packed, model._heads, model.history = network, plan.heads, self.history
        model._fields = self.source.schema.describe(features.columns)
        model._inputs, model._keeps_order = describe_inputs(inputs), features.keeps_order
        model._label_keys = list(dict.fromkeys(given_labels + plan.made_targets))
        model._logged = self.logger.logged
        keys = [column.key for spec in inputs for column in spec.columns]
        if keys != [each.key for each in features.columns] and model.getPreprocess() is None:
            # Columns went to inputs by name. Now order is enough.
            names = [[column.name for column in spec.columns] for spec in inputs]
            model._set(featuresCols=[each if len(each) > 1 else each[0] for each in names])
        if (preprocess := features.preprocess) and preprocess.encodes_table:
            encoder = preprocess.load()._for_scoring()
            model._set(preprocess=encoder, featuresCol=None, featuresCols=preprocess.names)
        tasks = {head.task for head in task_heads(plan.heads)}
        shapes = [None if spec.varies else spec.shape for spec in inputs]
        return model._set(
            device=None,
            precision=None,
            task=tasks.pop() if len(tasks) == 1 else "auto",
            inputShapes=None if set(shapes) == {None} else shapes,
            inputTypes=[spec.dtype for spec in inputs],
            inferenceBatchSize=model.getInferenceBatchSize() or plan.fixed_rows,
        )

    def finish(self) -> None:
        """Mark the fit as finished. A search also does so for a trial that it drops."""
        if self._recovery:
            self._recovery.finish()


def _log_plan(plan: TrainPlan, manifest: Manifest, transport: Transport) -> None:
    """Tell the user what the fit has decided, and which Param changes each decision."""
    counts = count_rows(manifest.train), count_rows(manifest.validation), manifest.dropped
    log.info("%d rows train, %d validate, and %d are dropped", *counts)
    way = transport.store.location.url if transport.is_shared else "Spark itself"
    log.info("Weights and any staged rows pass through %s (storePath)", way)
    for spec in plan.collator.inputs:
        given = describe(spec.columns), spec.dtype, list(spec.shape)
        log.info("The network gets %s as %s %s (inputTypes, inputShapes)", *given)
    for head, spec in zip(plan.setup.heads, plan.collator.labels, strict=False):
        taken = head.key, head.link or "plain values", head.task, head.label, spec.dtype
        log.info("Output %r gives %s, for %s on label %r as %s (task, loss)", *taken)
    if (config := plan.setup.config).patience is not None:
        goal = "high" if config.greater_is_better else "low"
        log.info("Early stopping wants %s %s (greaterIsBetter)", config.monitor, goal)


def advice_on_workers(history: Sequence[EpochRecord], workers: int) -> str | None:
    """Advise fewer workers if communication costs about as much as sharing the rows gains."""
    later = history[1:] or history
    talk, whole = (
        sum(e.get(key, 0) for e in later) for key in ("communication_seconds", "seconds")
    )
    if workers == 1 or talk < max(_LEAST_SECONDS, 0.8 * (1 - 1 / workers) * whole):
        return None
    return (
        f"The {workers} workers spent {talk / whole:.0%} of their time on each other, so fewer "
        "would probably be faster. Lower numWorkers, or raise batchSize."
    )

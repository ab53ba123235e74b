"""One fit on the driver, from top to bottom: check, stage, launch, collect."""

import uuid
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from spark_dl_ml._cluster import context, executors
from spark_dl_ml._cluster.executors import resources_of
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.progress import ProgressBar
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import count_rows
from spark_dl_ml._errors import Cancelled, ConfigError, SlotsLost, TrainingError, WorkerLost, warn
from spark_dl_ml._log import log, phase
from spark_dl_ml._ml.fit import decisions, encoding, from_params, lease, narrowing
from spark_dl_ml._ml.fit.checks import check_device, try_scoring
from spark_dl_ml._ml.fit.recovery import Recovery, next_attempt
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.fit.tracking import FitLogger
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.outputs import output_columns, predict_step_of
from spark_dl_ml._ml.params import unused
from spark_dl_ml._ml.params.groups import EstimatorParams
from spark_dl_ml._network.framework import PackedNetwork
from spark_dl_ml._network.inputs import sample_batch
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._train.builder import NetworkBuilder
from spark_dl_ml._train.dry_run import DryRun, useful_threads
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.job import TrainJob, TrainResult
from spark_dl_ml._train.metrics import greater_is_better
from spark_dl_ml._train.planner import TrainPlan
from spark_dl_ml._train.rank_main import train_rank
from spark_dl_ml._train.trainer import EpochRecord
from spark_dl_ml._worker import memory
from spark_dl_ml._worker.channel import Message, Receiver

_SENT_TO_RANKS = (
    "loss",
    "trainStep",
    "optimizer",
    "lrScheduler",
    "metrics",
    "callbacks",
    "augment",
)


@dataclass(eq=False)
class Fit:
    """A fit, whose phases are called in order. A search calls `launch` for a few epochs at a time.

    Once it is staged, its weights are in the store, so that the driver can hold many fits.
    """

    params: EstimatorParams
    framework: TrainingFramework
    source: Source
    workspace: Workspace
    logger: FitLogger
    grid_point: list[Any] | None
    result: TrainResult = field(default_factory=TrainResult)

    @phase("check")
    def check(self) -> None:
        """Refuse Params, columns, a cluster or a network that cannot work, before rows are read."""
        framework = self.framework
        spark = self.source.spark
        schema = self.source.schema
        params, self._unusable_columns = encoding.with_table_columns(self.params, schema)
        if params.getModel() is None:
            raise ConfigError(
                "model is required: a network, or a class or function that builds one."
            )
        model = framework.adopt(params.getModel())
        builder = NetworkBuilder(framework, model, params.getModelParams(), params.getSeed())
        config = framework.prepare(from_params.config_of(params, spark), model)
        builder = replace(builder, spills=config.parallelism.splits_weights)
        targets, features = from_params.look_up(
            params,
            schema,
            from_params.features_of(params, schema, framework),
            framework.may_compute_loss(config, model),
        )
        wants_moments = "data_summary" in builder.needs
        selection = from_params.selection_of(params, features, targets, schema, wants_moments)
        for name in filter(params.hasParam, _SENT_TO_RANKS):
            framework.pickler.dumps(params.getOrDefault(name), name)
        self._predict_step = predict_step_of(params, framework)

        interface, timeout = params.getNetworkInterface(), params.getTimeout()
        cores = params.getCoresPerWorker()
        self._placement = Placement(config.workers, config.device, interface, timeout, cores)
        check_device(self.source.engine.shares_machine, framework, config)
        self.workspace.check(self.source.engine, self._placement, framework.packages)
        self._store_path = from_params.store_path_of(params, spark)
        checkpoints = from_params.checkpoint_path_of(params, spark)
        places = self.source.location, self._store_path, checkpoints
        unused.warn_of_training_params(params, config, *places)
        self._checkpoint_seconds = context.seconds(spark, "spark.dlml.checkpointSeconds", 180)
        resources_of(spark)  # It refuses a bad setting.

        self._dry_run = DryRun(builder, features, selection, targets, config, params.getTask())
        self.features = features
        self._recovery = Recovery(
            params, checkpoints, self._dry_run, self.grid_point, self.workspace
        )
        with memory.releasing_memory():
            self._narrowed = narrowing.before_staging(self._dry_run, self.source, self._check_plan)

    @phase("stage")
    @memory.releasing_memory()
    def stage(self) -> None:
        """Put the rows and the starting weights where ranks get them, and make the ranks' job."""
        self._transport = self.workspace.transport(self.source.engine, self._store_path)
        plan = self._stage_rows(self._narrowed)
        # Only real rows may have shown that the network takes doubles or integers.
        wider = narrowing.for_network(self._dry_run, plan.network)
        if wider.selection.is_wider_than(self._narrowed.selection):
            log.info("The rows are staged again, since the network needs them as doubles")
            plan = self._stage_rows(wider)
        plan = self._check_plan(plan)
        for warning in plan.warnings:
            warn(warning)
        manifest = self._rows.manifest
        decisions.log_plan(plan, manifest, self._transport)
        self.logger.note_data(self.source.schema.describe(manifest.columns), manifest)
        self._job = self._make_job(plan)
        with self._dry_run.builder.seeded():
            self._useful_threads = useful_threads(self.framework, plan)
        self.plan = replace(plan, network=None, sample={})

    @phase("launch")
    def launch(self, until: int | None = None, verbose: int = 0) -> None:
        """Train to the end, or pause after epoch `until`."""

        def receive(message: Message) -> None:
            if "log" in message:
                return log.info("%s", message["log"])
            self.logger.receive(message)
            bar.receive(message)

        rows = count_rows(self._rows.manifest.train)
        self.logger.begin()
        with closing(ProgressBar(verbose, self._epochs, rows)) as bar:
            try:
                self.result = self._launch_with_restarts(until, receive)
            except BaseException as error:
                self.logger.end("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            if advice := decisions.advice_on_workers(self.history, self.workers):
                bar.receive({"hint": advice})
            bar.finish(self.history)
        self.logger.catch_up(self.history)
        if self.has_ended:
            self.logger.end("FINISHED")

    @phase("collect")
    def collect(self) -> PackedNetwork:
        """Take the trained weights out of the store, and empty it."""
        log.info(
            "The weights are those of epoch %d of %d", self.result.kept_epoch, len(self.history)
        )
        store = self._job.store
        stored = store.get(self.result.network or {})
        files = {name: lazy_files.keep(name, content) for name, content in stored.items()}
        store.discard(store.names())
        self.finish()
        return PackedNetwork(self.framework.name, files, self.plan.float_type)

    def finish(self) -> None:
        """Note that no later fit has anything to complete, as of a trial that a search dropped."""
        self._recovery.finish()

    @property
    def workers(self) -> int:
        return self._placement.workers

    @property
    def history(self) -> list[EpochRecord]:
        return list(self.result.history)

    @property
    def has_ended(self) -> bool:
        return self.result.network is not None

    @property
    def feature_columns(self) -> tuple[Column, ...]:
        """The features in the Params' order, which may not be that of the network's inputs."""
        return self.features.columns

    @property
    def label_keys(self) -> list[str]:
        """The names under which `preprocess` takes or makes a label or the weight."""
        given = [column.name for column in self._dry_run.selection.for_preprocess]
        return list(dict.fromkeys(given + self.plan.made_targets))

    @property
    def _epochs(self) -> int:
        return self.plan.setup.config.epochs

    def _check_plan(self, plan: TrainPlan) -> TrainPlan:
        """Check the Params that depend on the network's outputs, and decide which way is better."""
        heads = self._predict_step.heads if self._predict_step else plan.heads
        self.source.schema.check_free(each.name for each in output_columns(self.params, heads))
        unused.warn_of_output_params(self.params, heads)
        with self._dry_run.builder.seeded():
            try_scoring(self.framework, plan, self.features, self._predict_step)
        if (config := plan.setup.config).patience is None:
            return plan
        up = greater_is_better(
            "earlyStoppingMetric", config.monitor, plan.directions, config.greater_is_better
        )
        return replace(
            plan, setup=replace(plan.setup, config=replace(config, greater_is_better=up))
        )

    def _stage_rows(self, dry_run: DryRun) -> TrainPlan:
        self._rows = rows = self.workspace.rows(self.source, dry_run.selection, self._transport)
        manifest, warnings = rows.manifest, list[str]()
        if dry_run.selection.wants_profile:
            dry_run, manifest, warnings = encoding.learn(
                self.params, self.source.schema, dry_run, manifest, self._unusable_columns
            )
            self.features = dry_run.features
        config = self.params._sized_for(dry_run.config, count_rows(manifest.train))
        self.logger.note_params({"epochs": config.epochs, "batchSize": config.batch_size})
        dry_run = replace(dry_run, config=config)
        sample = sample_batch(
            next(rows.read(manifest.train[:1])), manifest.columns, manifest.shapes
        )
        assert sample is not None
        plan = dry_run.run(sample, manifest)
        return replace(plan, warnings=warnings + plan.warnings)

    def _make_job(self, plan: TrainPlan) -> TrainJob:
        framework, config, manifest = self.framework, plan.setup.config, self._rows.manifest
        store = self._transport.store.child(uuid.uuid4().hex).claim()
        return TrainJob(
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
            checkpoints=self._recovery.checkpoints(store, plan, manifest),
            checkpoints_for=self._checkpoints_for(),
            checkpoint_seconds=self._checkpoint_seconds,
        )

    def _checkpoints_for(self) -> Literal["pauses", "restarts", "new drivers"]:
        if self._recovery.folder:
            return "new drivers"
        if self.params.getMaxRestarts() and self._transport.is_shared:
            return "restarts"
        return "pauses"

    def _with_spare_cores(self) -> Placement:
        spark, useful = self.source.spark, self._useful_threads
        if self.framework.initializes_once:  # Fewer threads are not worth a new process.
            useful = max(useful, executors.task_cores(spark))
        fits, wants_all = self.workspace.fits_that_share_spark, self._job.preprocesses_in_threads
        return self.source.engine.with_spare_cores(self._placement, useful, fits, wants_all)

    def _launch_with_restarts(self, until: int | None, receive: Receiver) -> TrainResult:
        restarts, most = 0, self.params.getMaxRestarts()
        while True:
            self._job = next_attempt(self._job, self.workers, self._epochs, until)
            self._recovery.begin()
            placement = self._with_spare_cores()
            try:
                return TrainResult.merged(
                    self._transport.launch(train_rank, self._job, self._rows, placement, receive)
                )
            except (KeyboardInterrupt, Cancelled):
                if self._recovery.folder:
                    lease.outlast_cancelled_workers()
                raise
            except WorkerLost as lost:
                restarts += not isinstance(lost, SlotsLost)
                if restarts > most:
                    problem = f"{lost.args[0]} Gave up after {most} restarts (maxRestarts)."
                    raise TrainingError(problem, lost.rank, lost.traceback) from lost.__cause__
                self._placement = self.source.engine.after_losing(self._placement, lost)
                warn(f"Training restarts on {self.workers} worker(s). {lost.args[0][:300]}")

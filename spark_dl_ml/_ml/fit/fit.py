"""One fit on the driver, from top to bottom: `check`, `stage`, `Fit.launch`, `Fit.collect`."""

import uuid
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from spark_dl_ml._cluster import context, executors
from spark_dl_ml._cluster.executors import resources_of
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.progress import ProgressBar
from spark_dl_ml._data.manifest import count_rows
from spark_dl_ml._errors import (
    Cancelled,
    ConfigError,
    DataError,
    SlotsLost,
    TrainingError,
    WorkerLost,
    warn,
)
from spark_dl_ml._log import log, phase
from spark_dl_ml._ml.fit import decisions, encoding, from_params
from spark_dl_ml._ml.fit.checks import check_device, check_outputs, warn_of_unused_params
from spark_dl_ml._ml.fit.identity import FitIdentity
from spark_dl_ml._ml.fit.recovery import Claim, Recovery, next_attempt, wait_for_cancelled_workers
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.fit.tracking import FitLogger
from spark_dl_ml._ml.fit.transport import Rows, Transport
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.outputs import predict_step_of
from spark_dl_ml._ml.params.groups import EstimatorParams
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import PackedNetwork
from spark_dl_ml._network.inputs import dummy_batch, sample_batch
from spark_dl_ml._predict.steps import PredictStep
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.dry_run import DryRun
from spark_dl_ml._train.framework import TrainingFramework, load_training
from spark_dl_ml._train.job import TrainJob, TrainResult
from spark_dl_ml._train.planner import TrainPlan
from spark_dl_ml._train.rank_main import train_rank
from spark_dl_ml._train.sizing import NetworkBuilder
from spark_dl_ml._train.trainer import EpochRecord
from spark_dl_ml._worker import memory
from spark_dl_ml._worker.channel import Message, Receiver


@dataclass(frozen=True, kw_only=True)
class Checked:
    """A fit that has passed every check that needs no rows."""

    params: EstimatorParams
    source: Source
    workspace: Workspace
    dry_run: DryRun
    narrowed: DryRun
    """`dry_run` with its columns in the types in which to stage them."""
    unusable_columns: dict[str, str]
    predict_step: PredictStep | None
    placement: Placement
    store_path: Location | None
    claim: Claim | None
    checkpoint_seconds: float


@phase("check")
@memory.releasing_memory()
def check(
    given: EstimatorParams,
    framework: TrainingFramework,
    source: Source,
    workspace: Workspace,
    grid_point: list[Any] | None,
) -> Checked:
    """Refuse Params, columns, a cluster or a network that cannot work."""
    spark, schema = source.spark, source.schema
    params, unusable_columns = encoding.with_table_columns(given, schema)
    dry_run = _read_params(params, framework, source)
    config, predict_step = dry_run.config, predict_step_of(params, framework)

    interface, timeout = params.getNetworkInterface(), params.getTimeout()
    cores = params.getCoresPerWorker()
    placement = Placement(config.workers, config.device, interface, timeout, cores)
    check_device(source.engine.shares_machine, framework, config)
    workspace.check(source.engine, placement, framework.packages)
    store_path = from_params.store_path_of(params, spark)
    checkpoint_path = from_params.checkpoint_path_of(params, spark)
    warn_of_unused_params(params, config, source.location, store_path, checkpoint_path)
    checkpoint_seconds = context.seconds(spark, "spark.dlml.checkpointSeconds", 180)
    resources_of(spark)  # It refuses a bad setting.
    claim = None
    if checkpoint_path:
        claim = Claim(checkpoint_path, FitIdentity(params, dry_run), grid_point, workspace)

    narrowed = dry_run.narrowed_for(None)
    # The dry run after staging is enough if another fit of a search has staged the same rows.
    if not workspace.has_staged(source, narrowed.selection):
        if plan := _plan_before_staging(dry_run, source):
            check_outputs(given, schema, dry_run, plan, predict_step)
        narrowed = dry_run.narrowed_for(plan.network if plan else dry_run.network_without_rows())
    return Checked(
        params=given,
        source=source,
        workspace=workspace,
        dry_run=dry_run,
        narrowed=narrowed,
        unusable_columns=unusable_columns,
        predict_step=predict_step,
        placement=placement,
        store_path=store_path,
        claim=claim,
        checkpoint_seconds=checkpoint_seconds,
    )


def _read_params(params: EstimatorParams, framework: TrainingFramework, source: Source) -> DryRun:
    if params.getModel() is None:
        raise ConfigError("model is required: a network, or a class or function that builds one.")
    model, schema = framework.adopt(params.getModel()), source.schema
    builder = NetworkBuilder(framework, model, params.getModelParams(), params.getSeed())
    if params.getPrecision() == "auto" and "auto" not in framework.precisions:
        raise ConfigError("precision 'auto' is only for Torch. Use 'fp32' or 'bf16'.")
    config = framework.prepare(from_params.config_of(params, source.spark), model)
    builder = replace(builder, spills=config.parallelism.splits_weights)
    features = from_params.features_of(params, schema, framework)
    has_own_loss = framework.may_compute_loss(config, model)
    targets, features = from_params.targets_of(params, schema, features, has_own_loss)
    wants_moments = "data_summary" in builder.needs
    selection = from_params.selection_of(params, features, targets, schema, wants_moments)
    for name, param in params._declared_params().items():
        if param.config:  # So that an error names the Param that cannot be sent to ranks.
            framework.pickler.dumps(params.getOrDefault(name), name)
    return DryRun(builder, features, selection, targets, config, params.getTask())


def _plan_before_staging(dry_run: DryRun, source: Source) -> TrainPlan | None:
    """Try the network on made-up rows or the first few, if the schema says enough for that."""
    selection, shapes = dry_run.selection, dry_run.known_shapes()
    lacks_labels = dry_run.targets.problems and not dry_run.targets.are_optional
    if shapes is None or (selection.preprocess and source.is_costly and not lacks_labels):
        return None
    if not selection.preprocess:
        # A network may reject made-up values and yet be right. Then real rows settle it.
        with suppress(ConfigError, DataError):
            return dry_run.run(dummy_batch(selection.columns, shapes), None)
    first = source.first_rows(selection)
    row_filter = selection.preprocess if selection.drop_invalid else None
    sample = first and sample_batch(first.table, selection.columns, first.shapes, row_filter)
    return dry_run.run(sample, None) if sample else None


@phase("stage")
@memory.releasing_memory()
def stage(checked: Checked, logger: FitLogger) -> "Fit":
    """Put the rows and the starting weights where ranks get them, and make the ranks' job."""
    params, source = checked.params, checked.source
    transport = checked.workspace.transport(source.engine, checked.store_path)
    rows, dry_run, plan = _stage_and_plan(checked, checked.narrowed, transport)
    # A network that is built from facts of the rows shows only now which types it takes.
    wider = checked.dry_run.narrowed_for(plan.network)
    if wider.selection.is_wider_than(checked.narrowed.selection):
        log.info("The rows are staged again, since the network needs them as doubles")
        rows, dry_run, plan = _stage_and_plan(checked, wider, transport)
    plan = check_outputs(params, source.schema, dry_run, plan, checked.predict_step)

    framework, config, manifest = dry_run.builder.framework, plan.setup.config, rows.manifest
    for warning in plan.warnings:
        warn(warning)
    decisions.log_plan(plan, manifest, transport)
    logger.note_params({"epochs": dry_run.config.epochs, "batchSize": dry_run.config.batch_size})
    logger.note_data(source.schema.describe(manifest.columns), manifest)

    store = transport.store.child(uuid.uuid4().hex).claim()
    recovery = checked.claim.complete(plan, manifest) if checked.claim else None
    restarts = params.getMaxRestarts() and transport.is_shared
    job = TrainJob(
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
        checkpoints=recovery.checkpoints if recovery else CheckpointFolder(store),
        checkpoints_for="new drivers" if recovery else "restarts" if restarts else "pauses",
        checkpoint_seconds=checked.checkpoint_seconds,
    )
    with dry_run.builder.seeded():
        threads = plan.useful_threads(framework)
    if framework.initializes_once:  # Fewer threads are not worth a new process.
        threads = max(threads, executors.task_cores(source.spark))
    given_labels = [column.name for column in dry_run.selection.for_preprocess]
    return Fit(
        params=params,
        source=source,
        workspace=checked.workspace,
        recovery=recovery,
        logger=logger,
        transport=transport,
        rows=rows,
        features=dry_run.features,
        label_keys=list(dict.fromkeys(given_labels + plan.made_targets)),
        plan=replace(plan, network=None, sample={}),
        useful_threads=threads,
        placement=checked.placement,
        job=job,
    )


def _stage_and_plan(
    checked: Checked, dry_run: DryRun, transport: Transport
) -> tuple[Rows, DryRun, TrainPlan]:
    """Return the rows, the dry run with all that they have settled, and its plan."""
    rows = checked.workspace.rows(checked.source, dry_run.selection, transport)
    manifest, warnings = rows.manifest, list[str]()
    if dry_run.selection.wants_profile:
        dry_run, manifest, warnings = encoding.learn(
            checked.params, checked.source.schema, dry_run, manifest, checked.unusable_columns
        )
    config = checked.params._sized_for(dry_run.config, count_rows(manifest.train))
    dry_run = replace(dry_run, config=config)
    sample = sample_batch(next(rows.read(manifest.train[:1])), manifest.columns, manifest.shapes)
    assert sample is not None
    plan = dry_run.run(sample, manifest)
    return rows, dry_run, replace(plan, warnings=warnings + plan.warnings)


@dataclass(eq=False, kw_only=True)
class Fit:
    """A staged fit. Its weights are in the store, so that the driver can hold many fits."""

    params: EstimatorParams
    source: Source
    workspace: Workspace
    recovery: Recovery | None
    """None without `checkpointPath`."""
    logger: FitLogger
    transport: Transport
    rows: Rows
    features: Features
    """In the Params' order, which may not be that of the network's inputs."""
    label_keys: list[str]
    """The names under which `preprocess` takes or makes a label or the weight."""
    plan: TrainPlan
    useful_threads: int
    # Only these change, with each launch.
    placement: Placement
    job: TrainJob
    result: TrainResult = field(default_factory=TrainResult)

    @property
    def workers(self) -> int:
        return self.placement.workers

    @property
    def history(self) -> list[EpochRecord]:
        return list(self.result.history)

    @property
    def has_ended(self) -> bool:
        return self.result.network is not None

    @phase("launch")
    def launch(self, until: int | None = None, verbose: int = 0) -> None:
        """Train to the end, or pause after epoch `until`, as a search has it do."""

        def receive(message: Message) -> None:
            if "log" in message:
                return log.info("%s", message["log"])
            self.logger.receive(message)
            bar.receive(message)

        epochs, rows = self.plan.setup.config.epochs, count_rows(self.rows.manifest.train)
        self.logger.begin()
        with closing(ProgressBar(verbose, epochs, rows)) as bar:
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

    def _launch_with_restarts(self, until: int | None, receive: Receiver) -> TrainResult:
        engine, restarts, most = self.source.engine, 0, self.params.getMaxRestarts()
        while True:
            self.job = next_attempt(self.job, self.workers, self.plan.setup.config.epochs, until)
            if self.recovery:
                self.recovery.begin()
            fits, wants_all = self.workspace.fits_that_share_spark, self.job.preprocesses_in_threads
            wide = engine.with_spare_cores(self.placement, self.useful_threads, fits, wants_all)
            try:
                by_rank = self.transport.launch(train_rank, self.job, self.rows, wide, receive)
                return TrainResult.merged(by_rank)
            except (KeyboardInterrupt, Cancelled):
                if self.recovery:
                    wait_for_cancelled_workers()
                raise
            except WorkerLost as lost:
                restarts += not isinstance(lost, SlotsLost)
                if restarts > most:
                    problem = f"{lost.args[0]} Gave up after {most} restarts (maxRestarts)."
                    raise TrainingError(problem, lost.rank, lost.traceback) from lost.__cause__
                self.placement = engine.after_losing(self.placement, lost)
                warn(f"Training restarts on {self.workers} worker(s). {lost.args[0][:300]}")

    @phase("collect")
    def collect(self) -> PackedNetwork:
        """Take the trained weights out of the store, and empty it."""
        log.info(
            "The weights are those of epoch %d of %d", self.result.kept_epoch, len(self.history)
        )
        store = self.job.store
        stored = load_training(self.job.framework, self.job.variant).completed(
            store.get(self.result.network or {}), partial(store.get, self.job.network)
        )
        files = {name: lazy_files.keep(name, content) for name, content in stored.items()}
        store.discard(store.names())
        self.finish()
        return PackedNetwork(self.job.framework, files, self.plan.float_type)

    def finish(self) -> None:
        """Mark the fit as finished. A search also does so for a trial that it drops."""
        if self.recovery:
            self.recovery.finish()

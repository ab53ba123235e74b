"""What each rank does, from reading its shard to handing back the weights."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from spark_dl_ml._core.framework import (
    EpochRecord,
    Files,
    Framework,
    SavedState,
    Trainer,
    TrainSetup,
    load_framework,
)
from spark_dl_ml._core.parallelism import SPLIT_NEEDS_OWN_GPUS
from spark_dl_ml._data.manifest import Manifest, RowGroup, count_rows
from spark_dl_ml._errors import ConfigError, TrainingError
from spark_dl_ml._loader.collator import Collator
from spark_dl_ml._loader.shard import RowReader, Shard
from spark_dl_ml._storage import delivery
from spark_dl_ml._storage.store import FileStore, temporary_store
from spark_dl_ml._train.checkpoints import Checkpoint, CheckpointFolder
from spark_dl_ml._train.epochs import EpochLoop, TrainProgress
from spark_dl_ml._worker import gpus, isolation
from spark_dl_ml._worker.memory import reusing_memory
from spark_dl_ml._worker.rank import Rank, nothing


@dataclass(frozen=True)
class TrainResult:
    history: tuple[EpochRecord, ...] = ()
    kept_epoch: int = 0
    """The one whose weights the fit returns, or would if it ended now."""
    network: dict[str, str] | None = None
    """A receipt from the store, once training has ended."""


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    """All that the driver tells a rank."""

    framework: str
    variant: str | None
    needs_own_process: bool
    splits_weights: bool
    """Then the framework keeps caches that outlive its ranks, so it gets a fresh process."""
    device: str
    setup: bytes
    """Still pickled, so that a worker which lacks the user's modules can say so."""
    greater_is_better: bool
    collator: Collator
    manifest: Manifest
    read: RowReader | None
    """None if each rank is sent its rows."""
    store: FileStore
    network: dict[str, str]
    """A receipt from the store, for the network before any training."""
    checkpoints: CheckpointFolder
    checkpoints_for: Literal["pauses", "restarts", "new drivers"]
    checkpoint_seconds: float
    attempt: str = ""
    """It tells this attempt's files from those of a rank that Spark has not yet killed."""
    resume: Checkpoint | None = None
    pause_after: int | None = None
    """An epoch."""


def train_rank(job: TrainJob, rank: Rank) -> TrainResult | None:
    """Rank 0 returns the result."""
    main, on_gpu = partial(_join_and_train, job), rank.slot.gpu is not None
    # NCCL reads its settings once, and torch does not support a second group after it. TensorFlow
    # keeps its first peers and all its GPU memory.
    uses_up_process = (
        (on_gpu or rank.world > 1) if job.needs_own_process else on_gpu and rank.world > 1
    )
    if uses_up_process or job.splits_weights:
        return isolation.run_in_a_fresh_process(main, rank)
    return isolation.run_reusing_a_process(main, rank, (job.framework, job.variant))


def train_rank_apart(job: TrainJob, fetch: Callable[[], Files], rank: Rank) -> tuple[Any, Files]:
    """Where the driver's store is out of reach. Files are fetched from it, and returned for it."""
    with temporary_store(None) as store:
        store.write(fetch())
        delivery.receive(rank.inbox if job.read is None else (), store)
        if job.checkpoints.store == job.store:
            job = replace(job, checkpoints=replace(job.checkpoints, store=store))
        given = set(store.names())
        outcome = train_rank(replace(job, store=store), rank)
        return outcome, store.get({name: name for name in store.names() if name not in given})


def _join_and_train(job: TrainJob, rank: Rank) -> TrainResult | None:
    framework = load_framework(job.framework, job.variant)
    gpu = _confirm_gpu(job, framework, rank)
    try:
        # Joining comes first, so that the others notice at once if this rank fails.
        with framework.join(rank, gpu) as make_trainer:
            job.store.check_reachable()
            job.checkpoints.store.check_reachable()
            setup: TrainSetup = framework.unpickler.loads(job.setup)
            outcome = _train(job, rank, setup, make_trainer(job.store.get(job.network), setup))
            del setup  # A callback may hold the network.
    except Exception as error:
        if framework.is_out_of_memory(error):
            raise TrainingError(
                f"Rank {rank.index} ran out of memory on its device. Lower batchSize, or keep it "
                "and raise accumulationSteps. precision='bf16' also saves memory."
            ) from error
        if advice := framework.explain(error):
            raise TrainingError(f"Rank {rank.index} failed. {advice}") from error
        raise
    # Not after an error: this waits for the GPU, which may never answer, and the process ends.
    framework.release()
    return outcome


def _confirm_gpu(job: TrainJob, framework: Framework, rank: Rank) -> int | None:
    """The GPU's index in this process, which sees no other, or None for the CPU."""
    if rank.slot.gpu is None:
        return None
    if not gpus.confirm(framework.gpu_count() > 0, job.device, framework.engine, rank.warn):
        return None
    if not rank.own_gpus:
        if job.splits_weights:
            raise ConfigError(SPLIT_NEEDS_OWN_GPUS)
        rank.warn(
            f"numWorkers is {rank.world}, but some of them share a GPU, so gradients are summed "
            "through the CPU and not by NCCL. A worker for each GPU is usually faster."
        )
    return 0


def _train(job: TrainJob, rank: Rank, setup: TrainSetup, trainer: Trainer) -> TrainResult | None:
    config = setup.config
    manager = CheckpointManager(job, load_framework(job.framework, job.variant), rank, trainer)
    limit = config.memory_limit or rank.resources.default_memory_limit()
    if config.parallelism.tensor_plan:  # A replica's ranks must take their rows in one order.
        limit = int(trainer.broadcast(float(limit)))
    progress = manager.begin(limit)
    pause = min(job.pause_after or config.epochs, config.epochs)

    def has_ended() -> bool:
        done = len(progress.history)
        return done <= pause and (progress.stopped or done == config.epochs)

    with ExitStack() as stack:

        def open_shard(groups: list[RowGroup]) -> Shard:
            all_rows = count_rows(job.manifest.train + job.manifest.validation)
            shard = Shard(
                groups,
                job.read or partial(delivery.read_received, job.store),
                job.collator,
                rank=trainer.replica,
                world=config.parallelism.replicas(rank.world),
                shuffle=config.shuffle,
                seed=config.seed,
                memory_limit=progress.memory_limit * count_rows(groups) // all_rows,
                accelerator=trainer.accelerator,
                dealt=job.read is None,
            )
            return stack.enter_context(closing(shard))

        regular = job.checkpoints_for != "pauses"
        epochs = EpochLoop(
            trainer=trainer,
            config=config,
            greater_is_better=job.greater_is_better,
            train=open_shard(job.manifest.train),
            validation=open_shard(job.manifest.validation) if job.manifest.validation else None,
            progress=progress,
            report=rank.send if rank.index == 0 else nothing,
            checkpoint=partial(manager.write, progress),
            checkpoint_seconds=job.checkpoint_seconds if regular else None,
        )
        stack.enter_context(reusing_memory())
        for _ in epochs.run(pause):
            wanted_later = not has_ended() and (regular or len(progress.history) == pause)
            if wanted_later or job.checkpoints_for == "new drivers":
                manager.write(progress)

    files = None
    if has_ended():
        if progress.best_epoch:
            trainer.restore_weights()
        trainer.end(progress.history)
        files = trainer.pack()
    if rank.index > 0:
        return None
    # A checkpoint of an earlier driver's may be from beyond the pause.
    history = tuple(progress.history[:pause])
    kept = min(trainer.kept_epoch() or progress.best_epoch or len(history), len(history))
    return TrainResult(
        history, kept, job.store.put(f"trained-{job.attempt}", files) if files else None
    )


class CheckpointManager:
    """Takes one rank's state from a checkpoint, and to the next."""

    def __init__(self, job: TrainJob, framework: Framework, rank: Rank, trainer: Trainer) -> None:
        self._job, self._framework, self._rank, self._trainer = job, framework, rank, trainer
        self._latest = job.resume

    def begin(self, memory_limit: int) -> TrainProgress:
        if (resume := self._job.resume) is None:
            progress = TrainProgress(memory_limit=memory_limit)
            self._trainer.begin(progress.history, None)
            return progress
        first = self._read(resume, 0)
        own = self._read(resume, self._rank.index) if resume.step and self._rank.index else first
        progress = TrainProgress(**own["standing"])
        if progress.stopped and self._job.checkpoints_for == "new drivers":
            self._rank.warn(
                "checkpointPath holds a fit that early stopping or a callback ended, so this one "
                "trains no epoch and returns those weights. Choose another folder to start anew."
            )
        if not resume.step:
            progress.memory_limit = memory_limit
        saved = SavedState(
            first=first["learner"],
            others=(self._read(resume, part)["learner"] for part in range(1, resume.parts)),
            own=own["learner"] if resume.step else None,
        )
        self._trainer.begin(progress.history, saved)
        return progress

    def write(self, progress: TrainProgress) -> None:
        rank, checkpoints = self._rank, self._job.checkpoints
        parts = rank.world if progress.step or self._trainer.is_sharded else 1
        checkpoint = Checkpoint(len(progress.history), progress.step, self._job.attempt, parts)
        if rank.index < parts:
            state = {"standing": vars(progress), "learner": self._trainer.save(bool(progress.step))}
            checkpoints.write(checkpoint, rank.index, partial(self._framework.write_state, state))
        if rank.index == 0:
            checkpoints.prune(checkpoint, self._latest)
        self._latest = checkpoint

    def _read(self, checkpoint: Checkpoint, part: int) -> Any:
        with self._job.checkpoints.open(checkpoint, part) as stream:
            return self._framework.read_state(stream)

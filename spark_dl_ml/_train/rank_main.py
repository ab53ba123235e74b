"""What each rank does, from reading its shard to handing back the weights."""

from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

from spark_dl_ml._data.sharding import check_all_get_rows
from spark_dl_ml._errors import ConfigError, TrainingError
from spark_dl_ml._train.checkpoints import Checkpoint
from spark_dl_ml._train.config import SPLIT_NEEDS_OWN_GPUS
from spark_dl_ml._train.epochs import EpochLoop, TrainProgress
from spark_dl_ml._train.framework import TrainingFramework, load_training
from spark_dl_ml._train.job import TrainJob, TrainResult
from spark_dl_ml._train.shard import Shard
from spark_dl_ml._train.shard_plan import ShardReader
from spark_dl_ml._train.trainer import SavedState, Trainer, TrainSetup
from spark_dl_ml._worker import gpus, memory, processes
from spark_dl_ml._worker.rank import Rank, nothing


class CheckpointManager:
    def __init__(self, job: TrainJob, rank: Rank, trainer: Trainer) -> None:
        self._job, self._rank, self._trainer, self._latest = job, rank, trainer, job.resume
        self._framework = load_training(job.framework, job.variant)

    def begin(self, memory_limit: int, whole_passes: bool) -> TrainProgress:
        """Start the trainer, from the checkpoint that the driver chose if there is one."""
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
        if not resume.step and whole_passes:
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
            # The format fixes these two keys.
            state = {"standing": vars(progress), "learner": self._trainer.save(bool(progress.step))}
            checkpoints.write(checkpoint, rank.index, partial(self._framework.write_state, state))
        if rank.index == 0:
            checkpoints.prune(checkpoint, self._latest)
        self._latest = checkpoint

    def _read(self, checkpoint: Checkpoint, part: int) -> Any:
        with self._job.checkpoints.open(checkpoint, part) as stream:
            return self._framework.read_state(stream)


_BFLOAT16_HINT = (
    "This GPU has bfloat16. With precision='bf16', a ResNet trains about twice as fast and a "
    "transformer several times, in less memory. A small network gains nothing."
)


def train_rank(job: TrainJob, read: ShardReader, rank: Rank) -> TrainResult:
    """Train as one rank, in the process that suits it. Only rank 0's result has a history."""
    main = partial(_join_and_train, job, read)
    on_gpu = rank.slot.gpu is not None
    has_peers = rank.world > 1
    # NCCL reads its settings once, and torch does not support a second group after it. TensorFlow
    # keeps its first peers and threads, and all its GPU memory.
    is_unusual = on_gpu or has_peers or rank.threads != rank.resources.cores
    uses_up_process = is_unusual if job.initializes_once else (on_gpu and has_peers)
    if uses_up_process or job.parallelism.needs_fresh_process or job.owns_loop:
        return processes.run_in_a_fresh_process(main, rank)
    return processes.run_reusing_a_process(main, rank, (job.framework, job.variant))


def _join_and_train(job: TrainJob, read: ShardReader, rank: Rank) -> TrainResult:
    if job.parallelism.splits_weights:  # The process is this fit's own.
        memory.return_large_blocks()
    framework = load_training(job.framework, job.variant)
    gpu = _confirm_gpu(job, framework, rank)
    device = "the CPU" if gpu is None else f"GPU {rank.slot.gpu}"
    rank.log(f"trains on {device}, with {rank.threads} core(s)")
    if job.preprocesses_in_threads and rank.loader_threads > rank.threads:
        rank.log(f"runs preprocess on {rank.loader_threads} cores")
    try:
        # Joining comes first, so that the others notice at once if this rank fails.
        with framework.join(rank, gpu) as make_trainer:
            job.store.check_reachable()
            job.checkpoints.store.check_reachable()
            setup: TrainSetup = framework.unpickler.loads(job.setup)
            if gpu is not None and job.would_gain_from_bfloat16 and framework.device.has_bfloat16():
                rank.send({"hint": _BFLOAT16_HINT})
            with framework.device.multiplying(setup.config.precision):
                trainer = make_trainer(job.store.get(job.network), setup)
                result = _train(job, read, rank, setup, trainer)
            del setup, trainer  # A callback may hold the network.
    except Exception as error:
        if framework.device.is_out_of_memory(error):
            raise TrainingError(
                f"Rank {rank.index} ran out of memory on its device. Lower batchSize, or keep it "
                "and raise accumulationSteps. precision='bf16' also saves memory."
            ) from error
        if advice := framework.device.explain(error):
            raise TrainingError(f"Rank {rank.index} failed. {advice}") from error
        raise
    # Not after an error: this waits for the GPU, which may never answer, and the process ends.
    framework.device.release()
    return result


def _confirm_gpu(job: TrainJob, framework: TrainingFramework, rank: Rank) -> int | None:
    """Return the GPU's index in this process, which sees no other, or None for the CPU."""
    if rank.slot.gpu is None:
        return None
    if not gpus.confirm(framework.device.gpu_count() > 0, job.device, framework.engine, rank.warn):
        return None
    if not rank.own_gpus:
        if job.parallelism.splits_weights:
            raise ConfigError(SPLIT_NEEDS_OWN_GPUS)
        rank.warn(
            f"numWorkers is {rank.world}, but some of them share a GPU, so gradients are summed "
            "through the CPU and not by NCCL. A worker for each GPU is usually faster."
        )
    return 0


def _train(
    job: TrainJob, read: ShardReader, rank: Rank, setup: TrainSetup, trainer: Trainer
) -> TrainResult:
    config = setup.config
    manager = CheckpointManager(job, rank, trainer)
    limit = config.memory_limit or rank.resources.default_memory_limit()
    shares_rows = config.parallelism.ranks_per_replica(rank.world) > 1
    if shares_rows:  # A replica's ranks must take them in one order.
        limit = int(trainer.broadcast(float(limit)))
    progress = manager.begin(limit, whole_passes=not config.epoch_steps)
    rank.log(f"holds up to {progress.memory_limit:,} bytes of rows in memory (memoryLimit)")
    pause = min(job.pause_after or config.epochs, config.epochs)

    def has_ended() -> bool:
        done = len(progress.history)
        return done <= pause and (progress.stopped or done == config.epochs)

    regular = job.checkpoints_for != "pauses"

    def checkpoint() -> None:
        wanted_later = not has_ended() and (regular or len(progress.history) == pause)
        if progress.step or wanted_later or job.checkpoints_for == "new drivers":
            manager.write(progress)

    with ExitStack() as stack:

        def open_shard(held_out: bool) -> Shard:
            total = job.totals[held_out]
            if job.owns_loop:
                check_all_get_rows(total.rows, rank.world)
            all_rows = sum(each.rows for each in job.totals.values())
            shard = Shard(
                total,
                read(held_out, trainer.replica),
                job.collator,
                rank=trainer.replica,
                world=config.parallelism.replicas(rank.world),
                shuffle=config.shuffle,
                seed=config.seed,
                memory_limit=progress.memory_limit * total.rows // all_rows,
                accelerator=trainer.accelerator,
                feeds_all=job.owns_loop,
                prefetches=not shares_rows,
                threads=rank.loader_threads,
            )
            return stack.enter_context(closing(shard))

        epochs = EpochLoop(
            trainer=trainer,
            config=config,
            train=open_shard(held_out=False),
            validation=open_shard(held_out=True) if job.totals[True].rows else None,
            progress=progress,
            last=pause,
            report=rank.send if rank.index == 0 else nothing,
            checkpoint=checkpoint,
            checkpoint_seconds=job.checkpoint_seconds if regular else None,
        )
        is_split = config.parallelism.splits_weights
        with closing(epochs), nullcontext() if is_split else memory.reusing_memory():
            trainer.fit(epochs)

    files = None
    if has_ended():
        if progress.best_epoch:
            trainer.restore_weights()
        trainer.end(progress.history)
        files = job.store.put(f"trained-{job.attempt}", trainer.pack())
    if rank.index > 0:
        return TrainResult(network=files)
    # A checkpoint of an earlier driver's may be from beyond the pause.
    history = tuple(progress.history[:pause])
    kept = min(trainer.kept_epoch() or progress.best_epoch or len(history), len(history))
    return TrainResult(history, kept, files)

"""What each rank does, from reading its shard to handing back the weights."""

from contextlib import ExitStack, closing, nullcontext
from functools import partial

from spark_dl_ml._data.sharding import check_all_get_rows
from spark_dl_ml._errors import ConfigError, TrainingError
from spark_dl_ml._train.config import SPLIT_NEEDS_OWN_GPUS
from spark_dl_ml._train.epochs import Checkpointer, EpochLoop
from spark_dl_ml._train.framework import TrainingFramework, load_training
from spark_dl_ml._train.job import TrainJob, TrainResult
from spark_dl_ml._train.shard import Shard
from spark_dl_ml._train.shard_plan import ShardReader
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker import gpus, memory, processes
from spark_dl_ml._worker.rank import Rank, nothing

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
    limit = config.memory_limit or rank.resources.default_memory_limit()
    shares_rows = config.parallelism.ranks_per_replica(rank.world) > 1
    if shares_rows:  # A replica's ranks must take them in one order.
        limit = int(trainer.broadcast(float(limit)))
    checkpointer = Checkpointer(job, rank, trainer)
    progress = checkpointer.begin(limit, whole_passes=not config.epoch_steps)
    rank.log(f"holds up to {progress.memory_limit:,} bytes of rows in memory (memoryLimit)")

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
                is_reread=config.steps(setup.rows) * config.batch_size >= 3 * setup.rows,
            )
            return stack.enter_context(closing(shard))

        epochs = EpochLoop(
            job=job,
            trainer=trainer,
            config=config,
            train=open_shard(held_out=False),
            validation=open_shard(held_out=True) if job.totals[True].rows else None,
            progress=progress,
            checkpointer=checkpointer,
            report=rank.send if rank.index == 0 else nothing,
        )
        is_split = config.parallelism.splits_weights
        with closing(epochs), nullcontext() if is_split else memory.reusing_memory():
            epochs.run()

    files = None
    if epochs.has_ended:
        if progress.best_epoch:
            trainer.restore_weights()
        trainer.end(progress.history)
        files = job.store.put(f"trained-{job.attempt}", trainer.pack())
    if rank.index > 0:
        return TrainResult(network=files)
    # A checkpoint of an earlier driver's may be from beyond the pause.
    history = tuple(progress.history[: epochs.last_epoch])
    kept = min(trainer.kept_epoch() or progress.best_epoch or len(history), len(history))
    return TrainResult(history, kept, files)

"""The training loop, around the model's own `train_step` and `test_step`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any

import keras
import numpy as np
from keras import ops

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs, map_inputs
from spark_dl_ml._keras import custom_objects, forward, internals, packing
from spark_dl_ml._keras.backend import ON_TENSORFLOW, backend
from spark_dl_ml._keras.forward import to_numpy
from spark_dl_ml._keras.training import optimizers, variables
from spark_dl_ml._keras.training.backend import Peers, training_backend
from spark_dl_ml._keras.training.callbacks import Callbacks
from spark_dl_ml._keras.training.compiling import Compiled
from spark_dl_ml._keras.training.gradients import GradientMean
from spark_dl_ml._keras.training.loss_tracker import KerasLossTracker
from spark_dl_ml._network.pickling import Pickler
from spark_dl_ml._network.seeds import derive_seed
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._train.augmenting import augmented
from spark_dl_ml._train.trainer import (
    STEPS_PER_SYNC,
    EpochRecord,
    SavedState,
    SteppingTrainer,
    TrainSetup,
    check_finite,
    quality_metrics,
)

_XLA_HINT = (
    "The model has jit_compile=True, which Keras sets by itself on a machine with a GPU, so XLA "
    "stayed off. On one worker, the Spark setting spark.dlml.gpuFastPaths turns it on."
)
# Running many steps in a call costs a second trace, and gains only where a step is cheap.
_FEWEST_STEPS = 512
_LARGEST_BATCH_BYTES = 1 << 20
_MOST_WEIGHTS = 2_000_000


class KerasTrainer(SteppingTrainer):
    def __init__(
        self,
        peers: Peers,
        network: keras.Model,
        metadata: packing.ModelMetadata,
        setup: TrainSetup,
        eager: bool = False,
    ) -> None:
        self._network, self._objects = network, metadata["objects"]
        self._peers, self._setup, self._config = peers, setup, setup.config
        self._reset_precision = forward.set_precision(network, setup.config.precision)
        self._check_ids = backend().watch_ids(network)
        with custom_objects.scope(self._objects):
            self.compiled = Compiled(network, setup)
        self.tracker, self._val_tracker = (
            KerasLossTracker(self.compiled, setup, peers) for _ in range(2)
        )
        whole = peers.world == 1 and self._config.accumulation_steps == 1
        self._gradients = None if whole else GradientMean(network, peers, self._config)
        eager = eager or network.run_eagerly
        xla = self._wants_xla(asked=metadata["xla"])
        if metadata["compile"].get("jit_compile") and not metadata["xla"] and not xla:
            self.hint = _XLA_HINT
        plain = partial(backend().callable, eager=eager, learns=True)
        compile_step = training_backend().with_xla if xla and not eager else plain
        self._train_step = compile_step(self._train_on)
        self._train_steps = compile_step(self._train_on_group)
        # Not with peers: a collective inside TensorFlow's loop never meets one outside it.
        self._groups_steps = whole and not eager and self._gains_from_groups()
        self._test_step = backend().callable(self._test_on, eager=eager, learns=False)
        self._augment: Any = self._config.augment and _Augment(self._config.augment)
        self._restored, self.replica = False, peers.rank
        self._epoch = self._steps = self._rows = self._total_rows = 0
        self._best: list[np.ndarray] = []
        self._unfinished: dict[str, Any] | None = None  # Set when resuming within an epoch.
        if peers.gpu is not None:
            self.accelerator = backend().device.accelerator(peers.gpu)

    def _wants_xla(self, asked: bool) -> bool:
        """Whether to try XLA. It cannot hold the all-reduce, so it is for a single worker."""
        return (
            self._config.compile == "auto"
            and self._peers.world == 1
            and (asked or (self._config.gpu_fast_paths and self._peers.gpu is not None))
            and all(layer.supports_jit for layer in internals.all_layers(self._network))
        )

    def _gains_from_groups(self) -> bool:
        """Whether to run many steps in one call, as Keras's `steps_per_execution` does."""
        config, example = self._config, self._setup.example
        return (
            ON_TENSORFLOW
            and config.compile == "auto"
            and config.steps(self._setup.rows) >= _FEWEST_STEPS
            and config.batch_size * sum(a.nbytes for a in example.arrays) <= _LARGEST_BATCH_BYTES
            and forward.count_weights(self._network) <= _MOST_WEIGHTS
        )

    def communication_seconds(self) -> float:
        return self._peers.seconds()

    def broadcast(self, value: float) -> float:
        return float(self._peers.total([value if self._peers.rank == 0 else 0])[0])

    def begin(self, history: list[EpochRecord], saved: SavedState | None) -> None:
        config = self._config
        keras.utils.set_random_seed(derive_seed(config.seed, self._peers.rank))
        self._callbacks = Callbacks(
            self.compiled.scheduler_callbacks + config.callbacks,
            self._network,
            self._peers,
            epochs=config.epochs,
            steps=config.steps_per_epoch(self._setup.rows),
        )
        self._callbacks.begin(saved.first["callbacks"] if saved else None)
        if saved:
            variables.assign(self._network.variables, (saved.own or saved.first)["variables"])
            variables.restore_optimizers(self._network, saved.first["optimizers"])
            self._best, self._unfinished = saved.first["best"], saved.own and saved.own["epoch"]

    def save(self, within_epoch: bool) -> Any:
        network = self._network
        saved: dict[str, Any] = {"variables": variables.values(network.variables)}
        if within_epoch:
            self._sync_loss()
            saved["epoch"] = {
                "counts": (self._steps, self._rows, self._total_rows),
                "scores": self.tracker.save(),
                "random": training_backend().random_state(),
            }
        if self._peers.rank > 0:
            return saved
        optimizers, callbacks = variables.save_optimizers(network), self._callbacks.save()
        return saved | {"best": self._best, "optimizers": optimizers, "callbacks": callbacks}

    def train(
        self, epoch: int, batches: Iterator[Batch], after_step: Callable[[int], None]
    ) -> dict[str, float]:
        callbacks = self._callbacks
        self._begin_epoch(epoch)
        grouped, synced = self._groups_steps and not callbacks.watch_batches, self._steps
        for group in _in_groups(batches) if grouped else ([each] for each in batches):
            if callbacks.watch_batches:
                callbacks.all.on_train_batch_begin(self._steps)
            if len(group) == 1:
                self.learn(group[0])
            else:
                self._learn_group(group)
            if callbacks.watch_batches:
                callbacks.all.on_train_batch_end(self._steps, self.tracker.latest())
            self._rows += sum(batch.rows for batch in group)
            self._total_rows += sum(batch.total_rows for batch in group)
            self._steps += len(group)
            if self._steps == 1 or self._steps - synced >= STEPS_PER_SYNC:
                self._sync_loss()
                synced = self._steps
            if callbacks.stop_midway():
                break
            after_step(self._steps)
        self.compiled_as = "xla" if getattr(self._train_step, "uses_xla", False) else "off"
        self._sync_loss()
        self.learning_rate = optimizers.latest_rate(self._network.optimizer)
        variables.synchronize_weights(self._network, self._peers, self._rows / self._total_rows)
        return self.tracker.finish()

    def augment(self, inputs: Inputs, seed: int) -> Inputs:
        return self._augment(inputs, seed)

    def _begin_epoch(self, epoch: int) -> None:
        resumed, self._unfinished, self._epoch = self._unfinished, None, epoch
        self._steps, self._rows, self._total_rows = resumed["counts"] if resumed else (0, 0, 0)
        if resumed:
            # Metrics get their variables in their first update.
            if self._setup.validates or self.compiled.losses:
                self._test_step(self.compiled.data(self._setup.example))
            self.tracker.restore(resumed["scores"])
            training_backend().set_random_state(resumed["random"])
        else:
            seed = derive_seed(self._config.seed, self.replica, epoch)
            variables.reseed(self._network.variables, seed)
        # In a resumed epoch, a callback must not change the learning rate a second time.
        before = variables.save_optimizers(self._network) if resumed else None
        self._callbacks.all.on_epoch_begin(epoch - 1)
        if before:
            variables.restore_optimizers(self._network, before)

    def learn(self, batch: Batch) -> None:
        earlier, noted = list[Any](), []
        with self._micro_batches(batch) as parts:
            for index, (rows, part) in enumerate(parts, 1):
                count, last = np.array(rows, np.float32), index == len(parts)
                summary, earlier = self._train_step(self.compiled.data(part), count, earlier, last)
                noted.append((rows, summary))
        self.tracker.record(noted)

    def _learn_group(self, group: list[Batch]) -> None:
        stacks = [np.stack(each) for each in zip(*(batch.arrays for batch in group), strict=True)]
        summaries = to_numpy(self._train_steps(stacks))
        for batch, summary in zip(group, summaries, strict=True):
            self.tracker.record([(batch.rows, summary)])

    def _train_on_group(self, stacks: list[Any]) -> Any:
        def step(arrays: list[Any]) -> Any:
            parts = iter(arrays)
            data = self.compiled.data(self._setup.example.map(lambda _: next(parts)))
            return self.tracker.summarize(self._network.train_step(data))

        return training_backend().for_each(step, stacks)

    def _train_on(
        self, data: Any, rows: Any, earlier: list[Any], last: bool
    ) -> tuple[Any, list[Any]]:
        def mass() -> Any:
            uneven = self.compiled.losses and self.compiled.losses[0].mass is not None
            return self.compiled.losses[0].mass * ops.sign(rows) if uneven else rows

        sums = self._gradients.expect(mass, earlier, last) if self._gradients else []
        return self.tracker.summarize(self._network.train_step(data)), sums

    def _sync_loss(self) -> None:
        self._check_ids()
        if len(recent := self.tracker.flush()):
            check_finite(recent, self._epoch, self._steps)
            self.running_loss = float(recent[-1])

    def validate(self, batches: Iterator[Batch]) -> dict[str, float]:
        callbacks = self._callbacks
        callbacks.all.on_test_begin()
        for step, batch in enumerate(batches):
            if callbacks.watch_batches:
                callbacks.all.on_test_batch_begin(step)
            self.test(batch)
            if callbacks.watch_batches:
                callbacks.all.on_test_batch_end(step, self._val_tracker.latest())
            if (step + 1) % STEPS_PER_SYNC == 0:
                self._val_tracker.flush()
        self._check_ids()
        scores = self._val_tracker.finish()
        callbacks.all.on_test_end(scores)
        return scores

    def test(self, batch: Batch) -> None:
        with self._micro_batches(batch) as parts:
            noted = [(rows, self._test_step(self.compiled.data(part))) for rows, part in parts]
        self._val_tracker.record(noted)

    def _test_on(self, data: Any) -> Any:
        return self._val_tracker.summarize(self._network.test_step(data))

    @contextmanager
    def _micro_batches(self, batch: Batch) -> Iterator[list[tuple[int, Batch]]]:
        """Give a batch's parts and their rows. A rank with none runs a dummy row, counted as 0."""
        if batch.rows:
            yield [(part.rows, part) for part in batch.split(self._config.accumulation_steps)]
        else:
            with variables.discarding_statistics(self._network):
                yield [(0, self._setup.example)]

    def end_epoch(self, history: list[EpochRecord]) -> bool:
        with custom_objects.scope(self._objects):
            stop = self._callbacks.end_epoch(history[-1], self.tracker.is_upward)
        self._network.reset_metrics()  # A callback may have evaluated the model.
        return stop

    def kept_epoch(self) -> int | None:
        return self._callbacks.kept_epoch()

    def keep_weights(self) -> None:
        self._best = variables.values(self._network.weights)

    def restore_weights(self) -> None:
        variables.assign(self._network.weights, self._best)
        self._restored = True

    def end(self, history: list[EpochRecord]) -> None:
        if self._network.optimizer.built and not self._restored:
            self._network.optimizer.finalize_variable_values(self._network.trainable_weights)
        self._callbacks.all.on_train_end(quality_metrics(history[-1]))

    def pack(self) -> Files:
        if self._peers.rank > 0:
            return {}
        self._reset_precision()
        with custom_objects.scope(self._objects):
            return packing.pack(self._network, {})


def _in_groups(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
    """Yield full groups of batches that have one shape, and the rest singly."""
    yield list(islice(batches, 1))  # The first step may make variables, which no loop allows.
    for _, alike in groupby(batches, lambda batch: [array.shape for array in batch.arrays]):
        while group := list(islice(alike, STEPS_PER_SYNC)):
            yield from [group] if len(group) == STEPS_PER_SYNC else ([each] for each in group)


class _Augment:
    """Calls `augment` with NumPy arrays, and seeds the Keras layers that it uses."""

    def __init__(self, function: Any) -> None:
        is_layer = isinstance(function, keras.Layer)
        self._function = partial(function, training=True) if is_layer else function
        self._random = Pickler.find(function, keras.Layer | keras.random.SeedGenerator)

    def __call__(self, inputs: Inputs, seed: int) -> Inputs:
        states = [internals.global_seed_generator().state]
        for each in self._random:
            states += each.variables if isinstance(each, keras.Layer) else [each.state]
        variables.reseed(states, seed)
        writable = map_inputs(lambda each: np.array(to_numpy(each)), inputs)
        return augmented(self._function, writable, _like)


def _like(new: Any, old: np.ndarray) -> np.ndarray:
    new = to_numpy(new)
    keeps_kind = (new.dtype.kind == "f") == (old.dtype.kind == "f")
    return np.ascontiguousarray(new, old.dtype if keeps_kind else None)

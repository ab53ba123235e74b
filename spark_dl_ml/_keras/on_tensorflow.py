"""Keras on TensorFlow: traced steps, and TensorFlow's collective op."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import keras
import psutil
import tensorflow as tf

from spark_dl_ml._errors import DataError, PeerLost, warn
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.backend import Backend, Peers, XlaRefusal, on_device_of
from spark_dl_ml._network.heads import Activations, Link
from spark_dl_ml._worker.rank import Rank, batch_scheduling

_LINKS: dict[str, Link] = {
    "Sigmoid": "probabilities",
    "Softmax": "probabilities",
    "LogSoftmax": "log_probabilities",
}
_ARITHMETIC = (
    *("AddV2", "Mul", "RealDiv", "Sub", "Mean", "Sum", "Maximum", "Minimum", "Max"),
    *("ConcatV2", "Pack", "Reshape", "StridedSlice", "Squeeze", "ExpandDims"),
)
_LOST = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


class OnTensorFlow(Backend):
    initializes_once = True
    takes_strings = True
    traces = True
    recovers_logits = True

    def gpu_count(self) -> int:
        return len(tf.config.list_physical_devices("GPU"))

    def claim(self, gpu: int | None, cores: int | None) -> None:
        wanted = [] if gpu is None else [tf.config.list_physical_devices("GPU")[gpu]]
        with suppress(RuntimeError):  # None of this can be changed after the first op.
            tf.config.set_visible_devices(wanted, "GPU")
            for device in wanted:
                tf.config.experimental.set_memory_growth(device, True)
            if cores:
                tf.config.threading.set_intra_op_parallelism_threads(cores)
                tf.config.threading.set_inter_op_parallelism_threads(cores)

    def has_bfloat16(self) -> bool:
        details = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        return any(each.get("compute_capability", (0, 0)) >= (8, 0) for each in details)

    def warn_of_hoarding(self) -> None:
        grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        if grows or not internals.tensorflow_has_started():
            return
        if any(
            not tf.config.experimental.get_memory_growth(device)
            and not tf.config.get_logical_device_configuration(device)
            for device in tf.config.get_visible_devices("GPU")
        ):
            warn(
                "TensorFlow has taken nearly all GPU memory in this process, so Spark's tasks will "
                "find little. Restart Python, and set the environment variable "
                "TF_FORCE_GPU_ALLOW_GROWTH=true before you build a model."
            )

    def device_name(self, gpu: int | None) -> str:
        return "cpu:0" if gpu is None else "gpu:0"  # No other is visible.

    def device_of(self, variable: keras.Variable) -> str:
        device = tf.DeviceSpec.from_string(variable.value.device)
        return f"{device.device_type.lower()}:{device.device_index}"

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = internals.tensorflow("eager.context", "global_seed")()
        tf.random.set_seed(seed)
        try:
            yield
        finally:
            tf.random.set_seed(before)

    def callable(self, function: Callable[..., Any], *, eager: bool, learns: bool) -> Any:
        def to_tensor(value: Any) -> Any:
            return (
                value if value is None or isinstance(value, bool) else tf.convert_to_tensor(value)
            )

        if eager:
            return lambda *arguments: function(*tf.nest.map_structure(to_tensor, arguments))
        # As in `model.fit`, AutoGraph is off. A batch of a new size makes that size variable.
        return tf.function(function, autograph=False, reduce_retracing=True)

    @contextmanager
    def recording_activations(self) -> Iterator[Activations]:
        recorded = Activations()

        def note(
            operation: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any
        ) -> None:
            if operation in _LINKS and tf.executing_eagerly():
                recorded.note(outputs[0], _LINKS[operation])
            elif operation == "Mul" and tf.executing_eagerly() and any(map(_stretches, inputs)):
                return  # A sigmoid that is stretched over the labels' range.
            elif operation in _ARITHMETIC and tf.executing_eagerly():
                floats = [x for x in inputs if tf.is_tensor(x) and x.dtype.is_floating and x.ndim]
                if operation != "Sub" or not getattr(inputs[0], "ndim", 0):  # As in 1 - p.
                    recorded.note_arithmetic(outputs[0], floats)

        internals.tensorflow("framework.op_callbacks", "add_op_callback")(note)
        try:
            yield recorded
        finally:
            internals.tensorflow("framework.op_callbacks", "remove_op_callback")(note)

    def with_xla(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = tf.function(function, autograph=False, reduce_retracing=True, jit_compile=True)

        def call(*arguments: Any) -> Any:
            try:
                return compiled(*arguments)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                raise XlaRefusal from error

        return call

    def for_each(self, step: Callable[[list[Any]], Any], stacks: list[Any]) -> Any:
        return tf.map_fn(step, stacks, fn_output_signature=tf.float32, parallel_iterations=1)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def watch_ids(self, network: keras.Model) -> Callable[[], None]:
        with on_device_of(network):
            layers = internals.all_layers(network)
            watched = [_Ids(e) for e in layers if type(e).call is keras.layers.Embedding.call]

        def check() -> None:
            for each in watched:
                each.check()

        return check

    def dense(self, gradient: Any) -> Any:
        return tf.convert_to_tensor(gradient)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    @contextmanager
    def connect(self, rank: Rank, gpu: int | None) -> Iterator[Peers]:
        self.claim(gpu, rank.threads)
        if rank.listener is None:
            with keras.device(self.device_name(gpu)):
                yield Peers(gpu=gpu)
            return
        try:
            with batch_scheduling():
                _start_server(rank, rank.listener)
                reduce = _AllReduce(rank, "nccl" if gpu is not None and rank.own_gpus else "ring")
            with keras.device(self.device_name(gpu)):
                yield Peers(rank.index, rank.world, reduce, reduce.seconds, gpu)
        except _LOST as error:
            raise PeerLost.of(error.message[:300]) from error

    def release(self) -> None:
        """Do nothing. TensorFlow never frees GPU memory, so its process ends instead."""


def _stretches(factor: Any) -> bool:
    return len(getattr(factor, "shape", ())) == 0 and bool(abs(factor) > 1)


def _start_server(rank: Rank, listener: socket.socket) -> None:
    """Connect the ranks as MultiWorkerMirroredStrategy would, under which `model.fit` fails."""
    port = listener.getsockname()[1]
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(
            {"worker": [f"{host}:{port}" for host, port in rank.addresses]}
        ).as_cluster_def(),
        job_name="worker",
        task_index=rank.index,
        protocol="grpc",
    )
    context = internals.tensorflow("eager.context", "context")()
    context.configure_collective_ops(
        collective_leader="/job:worker/replica:0/task:0",
        device_filters=(f"/job:worker/task:{rank.index}",),
    )
    server.default_session_config.CopyFrom(context.config)
    os.environ.update(rank.network_settings())
    listener.close()
    context.enable_collective_ops(server)
    context.ensure_initialized()
    if rank.resources.local:
        _keep_to_loopback(port)


def _keep_to_loopback(port: int) -> None:
    """Bind TensorFlow's port to loopback, since it listens on every interface by itself."""
    with suppress(AttributeError, OSError):
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr.port == port:
                with socket.socket(fileno=os.dup(each.fd)) as listening:
                    listening.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


class _Ids:
    """Watches an embedding's ids. For one beyond it, a GPU gives zeros and XLA the last row."""

    def __init__(self, layer: keras.layers.Embedding) -> None:
        self._layer, self._look_up = layer, layer.call
        # XLA drops assertions, so the step only keeps a note.
        self._farthest = tf.Variable(0, trainable=False, dtype=tf.int64)
        vars(layer)["call"] = self._call

    def _call(self, inputs: Any) -> Any:
        ids = tf.cast(getattr(inputs, "values", inputs), tf.int64)
        ids = tf.maximum(ids, -1 - ids)  # Keras counts a negative one from the end.
        self._farthest.assign(tf.maximum(self._farthest, tf.reduce_max(ids)))
        return self._look_up(inputs)

    def check(self) -> None:
        if (farthest := int(self._farthest)) >= self._layer.input_dim:
            self._farthest.assign(0)
            raise DataError(
                f"Embedding {self._layer.name!r} has {self._layer.input_dim} rows, but got an id "
                f"that needs {farthest + 1}. Raise its input_dim, or map unknown ids to one."
            )


class _AllReduce:
    def __init__(self, rank: Rank, method: str) -> None:
        self._world, self._timeout, self._method = rank.world, rank.timeout, method
        self._keys: dict[tuple[Any, ...], int] = {}
        self._next_key = count(1)
        with tf.device("cpu:0"):
            self._seconds = tf.Variable(0.0, dtype=tf.float64)

    def seconds(self) -> float:
        return float(self._seconds)

    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.device("cpu:0"), tf.control_dependencies([tensor]):
            started = tf.timestamp()
        with tf.control_dependencies([started]):
            total = self._reduce(tensor)
        with tf.device("cpu:0"), tf.control_dependencies([total]):
            self._seconds.assign_add(tf.timestamp() - started)
        return total

    def _reduce(self, tensor: tf.Tensor) -> tf.Tensor:
        # A key is tied to a shape. Ranks trace at different times, but meet shapes in one order.
        kind = (tensor.dtype, tuple(tensor.shape))
        if kind not in self._keys:
            self._keys[kind] = next(self._next_key)
        return tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            group_size=self._world,
            group_key=1,
            instance_key=self._keys[kind],
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint=self._method,
            timeout_seconds=self._timeout,
        )


BACKEND = OnTensorFlow()

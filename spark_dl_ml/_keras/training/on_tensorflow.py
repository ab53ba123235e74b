"""Training on TensorFlow: XLA, many steps in one call, and TensorFlow's collective op."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import psutil
import tensorflow as tf

from spark_dl_ml._errors import PeerLost
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.backend import backend
from spark_dl_ml._keras.training.backend import Peers, TrainingBackend
from spark_dl_ml._worker.rank import Rank, batch_scheduling

_LOST = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


class TrainingOnTensorFlow(TrainingBackend):
    def with_xla(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return _XlaStep(step)

    def for_each(self, step: Callable[[list[Any]], Any], stacks: list[Any]) -> Any:
        return tf.map_fn(step, stacks, fn_output_signature=tf.float32, parallel_iterations=1)

    def dense(self, gradient: Any) -> Any:
        return tf.convert_to_tensor(gradient)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    @contextmanager
    def connect(self, rank: Rank, gpu: int | None) -> Iterator[Peers]:
        backend().device.claim(gpu, rank.threads)
        if rank.listener is None:
            with keras.device(backend().device_name(gpu)):
                yield Peers(gpu=gpu)
            return
        try:
            with batch_scheduling():
                _start_server(rank, rank.listener)
                reduce = _AllReduce(rank, "nccl" if gpu is not None and rank.own_gpus else "ring")
            with keras.device(backend().device_name(gpu)):
                yield Peers(rank.index, rank.world, reduce, reduce.seconds, gpu)
        except _LOST as error:
            raise PeerLost.of(error.message[:300]) from error


class _XlaStep:
    """Runs a step with XLA, until XLA refuses it. A refused call has changed nothing."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._xla = tf.function(step, autograph=False, reduce_retracing=True, jit_compile=True)
        self._plain = backend().callable(step, eager=False, learns=True)
        self.uses_xla = True

    def __call__(self, *arguments: Any) -> Any:
        if self.uses_xla:
            with suppress(tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                return self._xla(*arguments)
            self.uses_xla = False
        return self._plain(*arguments)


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


class _AllReduce:
    def __init__(self, rank: Rank, method: str) -> None:
        self._world, self._timeout, self._method = rank.world, rank.timeout, method
        self._keys: dict[tuple[Any, ...], int] = {}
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
        key = self._keys.setdefault((tensor.dtype, tuple(tensor.shape)), len(self._keys) + 1)
        return tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            group_size=self._world,
            group_key=1,
            instance_key=key,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint=self._method,
            timeout_seconds=self._timeout,
        )


BACKEND = TrainingOnTensorFlow()

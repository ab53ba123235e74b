"""Runs a user's own training function as one rank, in a fresh process."""

import json
import os
import socket
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle

from spark_dl_ml._core.pickling import Unpickler
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._loader.shard_plan import ShardReader
from spark_dl_ml._train.user_batches import Batches, DataJob
from spark_dl_ml._worker import network
from spark_dl_ml._worker.isolation import run_in_a_fresh_process
from spark_dl_ml._worker.rank import Rank

_MOST_UNSENT_LINES = 1000

_servers: list[Any] = []


@dataclass(frozen=True, kw_only=True)
class Program:
    call: bytes = field(repr=False)
    """The pickled function, with its arguments. It is opened only once the environment is set."""
    framework: str


def run_rank(
    program: Program, job: DataJob | None, read: ShardReader | None, rank: Rank
) -> tuple[bytes, list[str]]:
    """Run the function. Returns its pickled result, and the output that missed the driver."""
    unsent = deque[str](maxlen=_MOST_UNSENT_LINES)

    def show(line: str) -> None:
        line = f"[rank {rank.index}] {line}"
        if not rank.send({"output": line}):
            unsent.append(line)

    return run_in_a_fresh_process(partial(_call, program, job, read), rank, show), list(unsent)


def _call(program: Program, job: DataJob | None, read: ShardReader | None, rank: Rank) -> bytes:
    if rank.listener is None:  # The same function is to work on one worker.
        listener = socket.create_server((network.LOOPBACK, 0))
        rank = replace(rank, listener=listener, addresses=(listener.getsockname(),))
    os.environ.update(rank.network_settings())
    if rank.threads != rank.resources.cores or "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(rank.threads)
    {"torch": _as_torchrun, "tensorflow": _with_tf_config}[program.framework](rank)
    function, args, kwargs = Unpickler.loads(program.call)
    batches = [Batches(job, read, rank, program.framework)] if job and read else []
    result = function(*batches, *args, **kwargs)
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise ConfigError(
            f"What fn returned cannot be sent to the driver. {summarize(error)}"
        ) from None


def _as_torchrun(rank: Rank) -> None:
    """Set torchrun's environment, in which each rank is a node with one process and one GPU."""
    from spark_dl_ml._worker.rendezvous import open_store

    host, port = rank.addresses[0]
    settings = {
        **dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK", "ROLE_RANK"), rank.index),
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), rank.world),
        **dict.fromkeys(
            ("LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0
        ),
        "LOCAL_WORLD_SIZE": 1,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": f"spark-dl-ml-{port}",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in settings.items()})
    # As torchrun's agent does, this serves the store for as long as the process lives.
    _servers.append(open_store(rank))


def _with_tf_config(rank: Rank) -> None:
    assert rank.listener is not None
    rank.listener.close()
    cluster = {"worker": [f"{host}:{port}" for host, port in rank.addresses]}
    task = {"type": "worker", "index": rank.index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})

"""A report on the cluster, from the checks that a fit makes and one tiny job."""

import platform
import socket
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml import _dependencies
from spark_dl_ml._cluster import context, executors, versions
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._errors import ConfigError, TrainingError
from spark_dl_ml._ml.fit.from_params import store_path_of
from spark_dl_ml._ml.params.groups import EstimatorParams as Params
from spark_dl_ml._storage.store import FileStore, temporary_store
from spark_dl_ml._version import __version__
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.rank import Rank, nothing, physical_cores

_FRAMEWORKS = ("torch", "safetensors", "keras", "tensorflow")
_PACKAGES = (*_dependencies.ALWAYS, *_FRAMEWORKS)
_MOST_WORKERS = 16
_CONNECT_SECONDS = 5
# A framework and a small network take about this much.
_LITTLE_MEMORY = 1 << 30


def doctor(
    *,
    numWorkers: int | None = None,
    networkInterface: str | None = None,
    storePath: str | PathLike[str] | None = None,
    storageOptions: Mapping[str, Any] | None = None,
    timeout: float = 120,
) -> None:
    """Print what the driver and the executors have, and what to change for each problem.

    The arguments mean what the Params of those names do. Without `numWorkers` it visits up to 16
    executors. The report has no secrets, so it can go into a bug report.
    """
    spark = SparkSession.active()
    given: dict[str, Any] = {"storePath": storePath, "storageOptions": storageOptions}
    params = Params()._set(networkInterface=networkInterface, timeout=timeout, **given)
    params._set(numWorkers=_workers_to_visit(spark) if numWorkers is None else numWorkers)
    placement = Placement(params.getNumWorkers(), "auto", networkInterface, params.getTimeout())
    problems: list[str] = []
    noting = partial(_noting, problems)
    on_driver, visits, store = versions.installed(_PACKAGES), list[_Visit](), None
    with ExitStack() as stack:
        with noting():
            _dependencies.check_floors(on_driver, "The driver")
        with noting():
            if location := store_path_of(params, spark):
                store = stack.enter_context(temporary_store(location)).child("doctor").claim()
                store.write({"driver": b"written"})
        with noting():
            placement.check_settings(spark)
            visits = launch(spark, placement, partial(_visit, store), nothing)
        with noting():
            if store:
                _read(store, store.names())
    for name in filter(on_driver.get, _PACKAGES):
        with noting():
            versions.compare({name: each.versions[name]} for each in visits)
    problems += [problem for each in visits for problem in each.problems]
    problems += _memory_problems(spark)
    lines = [*_describe_spark(spark), f"Driver: {_describe(on_driver)}"]
    lines += [line for each in visits for line in each.lines]
    advice = [f"- {each}" for each in dict.fromkeys(problems)]
    print("\n".join([*lines, "Problems:" if advice else "No problems found.", *advice]))


@dataclass(frozen=True)
class _Visit:
    versions: dict[str, str | None]
    lines: list[str]
    problems: list[str]


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    """Note the errors and warnings of a check, and go on."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except (ConfigError, TrainingError) as error:
            problems.append(error.args[0])
    problems += [str(each.message) for each in caught if each.category is UserWarning]


def _workers_to_visit(spark: SparkSession) -> int:
    slots = Placement(1, "auto", None, 0).slots(spark)
    if slots is None:
        return 1
    return max(1, min(slots, max(2, executors.count(spark)), _MOST_WORKERS))


def _visit(store: FileStore | None, rank: Rank) -> _Visit:
    found, problems = versions.installed(_PACKAGES), list[str]()

    def works(check: Callable[[], object]) -> str:
        before = len(problems)
        with _noting(problems):
            check()
        return "yes" if len(problems) == before else "NO"

    reaches = {
        "the others": works(partial(_reach_peers, rank)) if rank.world > 1 else "not tried",
        "the driver": "yes" if rank.send({"log": ""}) else "no, so no progress is shown",
        "the store": works(partial(_use_store, store, rank)) if store else "none is set",
    }
    rank.wait_for_all()  # The others may still be knocking at this rank's port.
    lines = [
        f"Worker {rank.index} on {socket.gethostname()}: {_describe(found)}",
        f"  Cores: {rank.resources.cores} from Spark, {physical_cores()} on the machine. Default "
        f"memoryLimit: {rank.resources.default_memory_limit() >> 20:,} MiB. GPUs: "
        f"{len(gpus.visible())} visible, {int(rank.slot.gpu is not None)} for this task.",
        "  Reaches " + "; ".join(f"{name}: {answer}" for name, answer in reaches.items()) + ".",
    ]
    if gpus.visible() and rank.slot.gpu is None:
        problems.append(
            "An executor has GPUs, but Spark gives its tasks none. Set "
            "spark.executor.resource.gpu.amount and a discovery script, or device='cuda'."
        )
    return _Visit(found, lines, problems)


def _use_store(store: FileStore, rank: Rank) -> None:
    """Read what the driver has written, and write a file as a checkpoint is written."""
    store.check_reachable()
    _read(store, ["driver"])
    with store.create_atomically(f"worker-{rank.index}") as stream:
        stream.write(b"written")


def _read(store: FileStore, names: list[str]) -> None:
    for name in names:
        with store.open(name) as stream:
            stream.read()


def _reach_peers(rank: Rank) -> None:
    for host, port in rank.addresses:
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        except OSError as error:
            raise ConfigError(
                f"{socket.gethostname()} cannot reach a worker at {host}: {error}. Set "
                "networkInterface, or open the ports between executors."
            ) from None


def _memory_problems(spark: SparkSession) -> list[str]:
    allowed = executors.python_memory(spark)
    if allowed is None or allowed >= _LITTLE_MEMORY:
        return []
    return [
        f"Spark allows an executor's Python {allowed >> 20} MiB, which a framework alone may "
        "exceed. Raise spark.executor.memoryOverhead, or spark.executor.pyspark.memory if set."
    ]


def _describe(packages: Mapping[str, str | None]) -> str:
    named = (
        f"{name} {version}".strip() for name, version in packages.items() if version is not None
    )
    return ", ".join([f"Python {platform.python_version()}", *named])


def _describe_spark(spark: SparkSession) -> list[str]:
    master = (context.setting(spark, "spark.master") or "hidden").partition("://")[0]
    memory, slots = executors.python_memory(spark), context.count_slots(spark)
    facts = {
        "Executors": executors.count(spark) or "none seen",
        "Slots": "unknown" if slots is None else slots,
        "Cores of an executor": executors.cores(spark) or "unknown",
        "Cores of a task": f"{executors.task_core_amount(spark):g}",
        "Memory for an executor's Python": f"{memory >> 20:,} MiB" if memory else "no limit",
        "Grows on demand": "yes" if context.is_elastic(spark) else "no",
    }
    return [
        f"spark_dl_ml {__version__} on {sys.platform}, Spark {spark.version}, "
        f"{'classic' if context.is_classic(spark) else 'Connect'}, master {master}",
        "  " + " ".join(f"{name}: {value}." for name, value in facts.items()),
    ]

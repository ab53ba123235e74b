"""The launcher, for a training loop of the user's own."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from typing import Any, Literal, TypeVar

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import count_rows
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._data.sharding import check_all_get_rows
from spark_dl_ml._errors import ConfigError, TrainingError, WorkerLost, suggest
from spark_dl_ml._ml.fit.from_params import store_path_of
from spark_dl_ml._ml.fit.sources import FrameSource
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.params.groups import EstimatorParams as Params
from spark_dl_ml._network.pickling import Pickled, Pickler, Unpickler
from spark_dl_ml._train.user_function import DataJob, Program, run_rank
from spark_dl_ml._worker.channel import Message

T = TypeVar("T")

_FRAMEWORKS = ("torch", "tensorflow")


def run(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    numWorkers: int = 1,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    framework: Literal["torch", "tensorflow"] = "torch",
    *,
    coresPerWorker: int | None = None,
    networkInterface: str | None = None,
    timeout: float = 600,
    data: DataFrame | None = None,
    batchSize: int | None = None,
    preprocess: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    storePath: str | PathLike[str] | None = None,
    storageOptions: Mapping[str, Any] | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on `numWorkers` Spark tasks at once, and return the results.

    Each call has a fresh process, which sees only its own GPU, with torchrun's environment for
    "torch" and `TF_CONFIG` for "tensorflow". What it prints is shown here. The other arguments
    mean what the Params of those names do. A failure raises `TrainingError`, and is not retried.

    With `data`, the function first gets its rank's batches, as dicts by column or as `preprocess`
    returns them. Each pass over them is an epoch, with the same number of batches on every rank.

    >>> run(lambda: os.environ["RANK"], numWorkers=2)
    >>> run(lambda batches: sum(len(each["x"]) for each in batches), data=df, numWorkers=2)
    """
    if not callable(fn):
        raise ConfigError(f"fn must be a function, not {repr(fn)[:80]}.")
    if framework not in _FRAMEWORKS:
        raise ConfigError(f"framework cannot be {framework!r}. {suggest(framework, _FRAMEWORKS)}")
    placement = Placement(
        workers=Params.numWorkers.checked(numWorkers),
        device=Params.device.checked(device),
        interface=Params.networkInterface.checked(networkInterface),
        timeout=Params.timeout.checked(timeout),
        cores=Params.coresPerWorker.checked(coresPerWorker),
    )
    call = Pickler.dumps((fn, tuple(args), dict(kwargs or {})), "fn or one of its arguments")
    main = partial(run_rank, Program(call=call, framework=framework))
    given: dict[str, Any] = {"batchSize": batchSize, "preprocess": preprocess, "shuffle": shuffle}
    given |= {"seed": seed, "storePath": storePath, "storageOptions": storageOptions}
    if data is None and (unused := [name for name, value in given.items() if value is not None]):
        raise ConfigError(f"{unused[0]} is for the rows in data, which is not set.")
    source = None if data is None else FrameSource(data)
    spark = source.spark if source else SparkSession.active()
    placement.check(spark, (framework,))
    try:
        if source and data is not None:
            params = Params()._set(featuresCols=data.columns, **given)
            results = _on_rows(main, source, params, placement)
        else:
            results = launch(spark, placement, partial(main, None, None), _show)
    except WorkerLost as lost:
        raise TrainingError(lost.args[0], lost.rank, lost.traceback) from lost.__cause__
    for line in (line for _, unsent in results for line in unsent):
        print(line)
    return [Unpickler.loads(result) for result, _ in results]


def _on_rows(main: Any, source: FrameSource, params: Params, placement: Placement) -> list[Any]:
    if params.getBatchSize() < placement.workers:
        raise ConfigError(
            f"batchSize is {params.getBatchSize()}, but each of the {placement.workers} workers "
            "needs a row in every batch. Raise it."
        )
    names = tuple(name for (name,) in params._feature_names())
    columns = tuple(source.schema.for_preprocess(n, "data", f"x{i}") for i, n in enumerate(names))
    preprocess = None
    if function := params.getPreprocess():
        load = Pickled(Pickler.dumps(function, "preprocess"))
        preprocess = Preprocess(load, columns, names, tuple((name,) for name in names))
    selection = Selection(
        features=columns,
        preprocess=None,
        labels=(),
        weight=None,
        indicator=None,
        validation_fraction=None,
        drop_invalid=False,
        seed=0,
    )
    with Workspace() as workspace:
        transport = workspace.transport(source.engine, store_path_of(params, source.spark))
        rows = workspace.rows(source, selection, transport)
        check_all_get_rows(count_rows(rows.manifest.train), placement.workers)
        job = DataJob(
            totals=rows.manifest.totals,
            columns=columns,
            shapes=rows.manifest.shapes,
            shuffle_seed=params.getSeed() if params.getShuffle() else None,
            store=transport.store,
            batch_size=params.getBatchSize(),
            seed=params.getSeed(),
            preprocess=preprocess,
        )
        return transport.launch(main, job, rows, placement, _show)


def _show(message: Message) -> None:
    print(message["output"], flush=True)

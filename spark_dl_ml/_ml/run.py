"""The launcher, for a training loop of the user's own."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypeVar

from pyspark.sql import SparkSession

from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._core.pickling import Pickler, Unpickler
from spark_dl_ml._errors import ConfigError, TrainingError, WorkerLost, suggest
from spark_dl_ml._params.groups import EstimatorParams as Params
from spark_dl_ml._train.user_function import Program, run_rank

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
    networkInterface: str | None = None,
    timeout: float = 600,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on `numWorkers` Spark tasks at once, and return the results.

    Each call has a fresh process, which sees only its own GPU, with torchrun's environment for
    "torch" and `TF_CONFIG` for "tensorflow". What it prints is shown here. The other arguments
    mean what the Params of those names do. A failure raises `TrainingError`, and is not retried.

    >>> run(lambda: os.environ["RANK"], numWorkers=2)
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
    )
    call = Pickler.dumps(partial(fn, *args, **kwargs or {}), "fn or one of its arguments")
    main = partial(run_rank, Program(call=call, framework=framework))
    spark = SparkSession.active()
    placement.check(spark, (framework,))
    try:
        results = launch(spark, placement, main, lambda line: print(line["output"], flush=True))
    except WorkerLost as lost:
        raise TrainingError(lost.args[0], lost.rank, lost.traceback) from lost.__cause__
    for line in (line for _, unsent in results for line in unsent):
        print(line)
    return [Unpickler.loads(result) for result, _ in results]

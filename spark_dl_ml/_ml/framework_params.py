"""The Params that only one framework has. docs/params.md is made from these."""

from typing import Any

from spark_dl_ml._ml import converters as to
from spark_dl_ml._ml.settings import HasSettings, Setting, accessors


def _plan(value: Any) -> dict[str, str]:
    style = to.one_of("colwise", "rowwise")
    return {name: style(each) for name, each in to.keywords(value).items()}


class TorchParams(HasSettings):
    """TorchEstimator only"""

    strategy = Setting(
        "'ddp' keeps all the state on every worker. 'zero1' shards the optimizer's, and 'fsdp' "
        "the weights and gradients too.",
        to.one_of("ddp", "zero1", "fsdp"),
        "ddp",
    )
    getStrategy, setStrategy = accessors(strategy)

    cpuOffload = Setting(
        "With 'fsdp': keep the shards in the host's memory, and update them there.", to.flag, False
    )
    getCpuOffload, setCpuOffload = accessors(cpuOffload)

    activationCheckpointing = Setting(
        "Save memory by computing each block again in the backward pass.", to.flag, False
    )
    getActivationCheckpointing, setActivationCheckpointing = accessors(activationCheckpointing)

    tensorParallel = Setting(
        "The Linear and Embedding layers to split over workers: by name, in which * is any one "
        "part, 'colwise' or 'rowwise'.",
        _plan,
        {},
    )
    getTensorParallel, setTensorParallel = accessors(tensorParallel)

    tensorParallelSize = Setting(
        "The workers that share one split network. All of them if unset.", to.whole(1)
    )
    getTensorParallelSize, setTensorParallelSize = accessors(tensorParallelSize)

    gradientCompression = Setting(
        "'fp16', 'bf16' or 'powersgd': send less between workers, and accept inexact gradients.",
        to.one_of("fp16", "bf16", "powersgd"),
    )
    getGradientCompression, setGradientCompression = accessors(gradientCompression)


class KerasParams(HasSettings):
    """KerasEstimator only"""

    customObjects = Setting(
        "By name, classes and functions that the model or a Param refers to by name alone. Those "
        "that the model holds are found without this.",
        to.keywords,
        {},
    )
    getCustomObjects, setCustomObjects = accessors(customObjects)

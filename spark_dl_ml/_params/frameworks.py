"""The Params that only one framework has."""

from typing import Any

from spark_dl_ml._params import converters as to
from spark_dl_ml._params.auto_param import AutoParam, HasParams, accessors


def _plan(value: Any) -> dict[str, str]:
    style = to.one_of("colwise", "rowwise")
    return {name: style(each) for name, each in to.keywords(value).items()}


class TorchParams(HasParams):
    """TorchEstimator only"""

    strategy = AutoParam(
        "'ddp' keeps all the state on every worker. 'zero1' shards the optimizer's, and 'fsdp' "
        "the weights and gradients too.",
        to.one_of("ddp", "zero1", "fsdp"),
        "ddp",
    )
    getStrategy, setStrategy = accessors(strategy)

    cpuOffload = AutoParam(
        "With 'fsdp': keep the shards in the host's memory, and update them there.", to.flag, False
    )
    getCpuOffload, setCpuOffload = accessors(cpuOffload)

    activationCheckpointing = AutoParam(
        "Save memory by computing each block again in the backward pass.", to.flag, False
    )
    getActivationCheckpointing, setActivationCheckpointing = accessors(activationCheckpointing)

    tensorParallel = AutoParam(
        "The Linear and Embedding layers to split over workers: by name, in which * is any one "
        "part, 'colwise' or 'rowwise'.",
        _plan,
        {},
    )
    getTensorParallel, setTensorParallel = accessors(tensorParallel)

    tensorParallelSize = AutoParam(
        "The workers that share one split network. All of them if unset.", to.whole(1)
    )
    getTensorParallelSize, setTensorParallelSize = accessors(tensorParallelSize)

    gradientCompression = AutoParam(
        "'fp16', 'bf16' or 'powersgd': send less between workers, and accept inexact gradients.",
        to.one_of("fp16", "bf16", "powersgd"),
    )
    getGradientCompression, setGradientCompression = accessors(gradientCompression)


class KerasParams(HasParams):
    """KerasEstimator only"""

    customObjects = AutoParam(
        "By name, classes and functions that the model or a Param refers to by name alone. Those "
        "that the model holds are found without this.",
        to.keywords,
        {},
    )
    getCustomObjects, setCustomObjects = accessors(customObjects)

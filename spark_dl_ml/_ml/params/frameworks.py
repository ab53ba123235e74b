"""The Params that only one framework has."""

from typing import Any

from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams, accessors


def _plan(value: Any) -> dict[str, str]:
    style = to.one_of("colwise", "rowwise")
    return {name: style(each) for name, each in to.keywords(value).items()}


def _factors(value: Any) -> dict[str, float]:
    return to.factors(to.keywords(value))


class TorchParams(HasParams):
    """TorchEstimator only"""

    trainStep = AutoParam(
        "Instead of loss: f(model, batch). It returns the mean loss, a loss per row, or a dict "
        "with 'loss', other numbers for history, and optionally 'count': how many terms the mean "
        "is over. It serves validation too.",
        to.function,
    )
    getTrainStep, setTrainStep = accessors(trainStep)

    learningRateFactors = AutoParam(
        "By a pattern of parameters' names, such as 'backbone.*', what multiplies their learning "
        "rate. 0 freezes them. Where several patterns match, the last counts.",
        _factors,
        {},
    )
    getLearningRateFactors, setLearningRateFactors = accessors(learningRateFactors)

    strategy = AutoParam(
        "'ddp' keeps all the state on every worker. 'zero1' shards the optimizer's, and 'fsdp' "
        "the weights and gradients too. 'pipeline' gives each worker a run of the blocks.",
        to.one_of("ddp", "zero1", "fsdp", "pipeline"),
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


class LightningParams(HasParams):
    """LightningEstimator only"""

    trainerParams = AutoParam(
        "Keyword arguments for Lightning's Trainer, such as gradient_clip_val.", to.keywords, {}
    )
    getTrainerParams, setTrainerParams = accessors(trainerParams)

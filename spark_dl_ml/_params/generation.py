"""The Params of `TextGenerator`."""

from typing import Any

from spark_dl_ml._params import converters as to
from spark_dl_ml._params.auto_param import AutoParam, HasParams, accessors


def _generate_keywords(value: Any) -> dict[str, Any]:
    """Keep a `GenerationConfig` as a dict, which can be saved."""
    keywords = to.keywords({"generation_config": value} if _is_config(value) else value)
    return {name: v.to_diff_dict() if _is_config(v) else v for name, v in keywords.items()}


def _is_config(value: Any) -> bool:
    return any(each.__name__ == "GenerationConfig" for each in type(value).__mro__)


class GenerationParams(HasParams):
    """TextGenerator"""

    featuresCol = AutoParam("The prompts.", to.text, "features")
    getFeaturesCol, setFeaturesCol = accessors(featuresCol)

    predictionCol = AutoParam("What the model writes.", to.text, "prediction")
    getPredictionCol, setPredictionCol = accessors(predictionCol)

    maxNewTokens = AutoParam("The most tokens to write for a row.", to.whole(1), 64)
    getMaxNewTokens, setMaxNewTokens = accessors(maxNewTokens)

    generateParams = AutoParam(
        "Keyword arguments for the model's generate, such as num_beams, or a GenerationConfig.",
        _generate_keywords,
        {},
    )
    getGenerateParams, setGenerateParams = accessors(generateParams)

    seed = AutoParam("Seeds sampling, together with each prompt.", to.whole(0), 0)
    getSeed, setSeed = accessors(seed)

    handleInvalid = AutoParam(
        "For a null or too long prompt: 'error', 'skip' the row, or 'keep' it with a null.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    getHandleInvalid, setHandleInvalid = accessors(handleInvalid)

    errorCol = AutoParam("Under 'keep': why a row has no text, and else null.", to.text)
    getErrorCol, setErrorCol = accessors(errorCol)

    inferenceBatchSize = AutoParam("Prompts per call of the model.", to.whole(1), 16)
    getInferenceBatchSize, setInferenceBatchSize = accessors(inferenceBatchSize)

    device = AutoParam("As for a TorchModel.", to.one_of("auto", "cpu", "cuda"), "auto")
    getDevice, setDevice = accessors(device)

    precision = AutoParam("As for a TorchModel.", to.one_of("fp32", "tf32", "bf16", "fp16"), "fp32")
    getPrecision, setPrecision = accessors(precision)

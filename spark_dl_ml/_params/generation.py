"""The Params of `TextGenerator`."""

from spark_dl_ml._params import converters as to
from spark_dl_ml._params.auto_param import AutoParam, HasParams, accessors


class GenerationParams(HasParams):
    """TextGenerator"""

    featuresCol = AutoParam("The prompts.", to.text, "features")
    getFeaturesCol, setFeaturesCol = accessors(featuresCol)

    predictionCol = AutoParam("What the model writes.", to.text, "prediction")
    getPredictionCol, setPredictionCol = accessors(predictionCol)

    maxNewTokens = AutoParam("The most tokens to write for a row.", to.whole(1), 64)
    getMaxNewTokens, setMaxNewTokens = accessors(maxNewTokens)

    generateParams = AutoParam(
        "Keyword arguments for the model's generate, such as do_sample or num_beams.",
        to.keywords,
        {},
    )
    getGenerateParams, setGenerateParams = accessors(generateParams)

    seed = AutoParam("Seeds sampling, together with each prompt.", to.whole(0), 0)
    getSeed, setSeed = accessors(seed)

    handleInvalid = AutoParam(
        "For a null prompt: 'error', 'skip' the row, or 'keep' it with a null.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    getHandleInvalid, setHandleInvalid = accessors(handleInvalid)

    inferenceBatchSize = AutoParam("Prompts per call of the model.", to.whole(1), 16)
    getInferenceBatchSize, setInferenceBatchSize = accessors(inferenceBatchSize)

    device = AutoParam("As for a TorchModel.", to.one_of("auto", "cpu", "cuda"), "auto")
    getDevice, setDevice = accessors(device)

    precision = AutoParam("As for a TorchModel.", to.one_of("fp32", "tf32", "bf16", "fp16"), "fp32")
    getPrecision, setPrecision = accessors(precision)

"""The stage that writes text with a Hugging Face language model."""

from functools import partial
from typing import Any

from pyspark.sql.types import StringType, StructField
from typing_extensions import Unpack

from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._tasks.base import TaskModel
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml.preprocess import Tokenize

__all__ = ["TextGenerator"]


def _generate_keywords(value: Any) -> dict[str, Any]:
    """Keep a `GenerationConfig` as a dict, which can be saved."""
    keywords = to.keywords({"generation_config": value} if _is_config(value) else value)
    return {name: v.to_diff_dict() if _is_config(v) else v for name, v in keywords.items()}


def _is_config(value: Any) -> bool:
    return any(each.__name__ == "GenerationConfig" for each in type(value).__mro__)


class TextGenerator(stubs.TextGenerator, TaskModel):
    """Writes a string for each prompt, greedily unless `generateParams` say otherwise.

    `model` is a Hugging Face model that has `generate`, or a `TorchModel` with one. `tokenizer` is
    a tokenizer, its name or folder, or a `Tokenize`. The prompt is not repeated in the result.

    >>> TextGenerator(model=tuned.getModel(), tokenizer=name, featuresCol="prompt").transform(df)
    """

    featuresCol = AutoParam("The prompts.", to.text, "features")
    predictionCol = AutoParam("What the model writes.", to.text, "prediction")
    maxNewTokens = AutoParam("The most tokens to write for a row.", to.whole(1), 64)
    generateParams = AutoParam(
        "Keyword arguments for the model's generate, such as num_beams, or a GenerationConfig.",
        _generate_keywords,
        {},
    )
    seed = AutoParam("Seeds sampling, together with each prompt.", to.whole(0), 0)
    handleInvalid = AutoParam(
        "For a null or too long prompt: 'error', 'skip' the row, or 'keep' it with a null.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    errorCol = AutoParam("Under 'keep': why a row has no text, and else null.", to.text)
    inferenceBatchSize = AutoParam("Prompts per call of the model.", to.whole(1), 16)
    device = AutoParam("As for a TorchModel.", to.one_of("auto", "cpu", "cuda"), "auto")
    precision = AutoParam("As for a TorchModel.", to.one_of("fp32", "tf32", "bf16", "fp16"), "fp32")

    def __init__(
        self,
        *,
        model: Any = None,
        tokenizer: Any = None,
        **params: Unpack[stubs.TextGeneratorKeywords],
    ) -> None:
        super().__init__(**params)
        if model is None and tokenizer is None:
            return
        network = model.getModel() if isinstance(model, TorchModel) else model
        if not hasattr(network, "generate") or tokenizer is None:
            raise ConfigError(
                "TextGenerator needs a tokenizer, and a model that has generate, such as an "
                f"AutoModelForCausalLM. It got {tokenizer!r:.40} and a {type(network).__name__}."
            )
        preprocess = tokenizer if isinstance(tokenizer, Tokenize) else Tokenize(tokenizer)
        self._model = TorchModel(model=network, preprocess=preprocess, outputSchema="string")

    def _follow_data(self, scorer: TorchModel, data: Any) -> None:
        if data is None:
            scorer._fields = [StructField(self.getFeaturesCol(), StringType()).jsonValue()]

    def _set_up(self, scorer: TorchModel) -> None:
        if (tokenize := scorer.getPreprocess()) is None:
            raise ConfigError("TextGenerator has no network. Pass model and tokenizer.")
        options = self.getGenerateParams()
        if taken := {"max_new_tokens", "max_length"} & options.keys():
            raise ConfigError(f"generateParams has {min(taken)!r}. Set maxNewTokens instead.")
        config = options.get("generation_config") or {}
        if self.isSet(self.seed) and not (config | options).get("do_sample"):
            warn("seed does nothing, as generateParams has no do_sample.")
        if self.isSet(self.maxNewTokens) or not config.get("max_new_tokens"):
            options = options | {"max_new_tokens": self.getMaxNewTokens()}
        tokenize = tokenize._with(_is_for_prompts=True)
        step = partial(tokenize.generate, seed=self.getSeed(), **options)
        scorer.setParams(preprocess=tokenize, predictStep=step)

"""The stage that writes text, or typed columns, with a Hugging Face language model."""

from functools import partial
from os import PathLike, fspath
from typing import Any, Literal

import pyarrow as pa
from pyspark.sql import types
from typing_extensions import Unpack

from spark_dl_ml._data import answers
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.outputs import fields_of, warn_if_set
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._network.heads import UNNAMED, typed_heads
from spark_dl_ml._tasks.by_name import Loaded, ModelByName, PretrainedParams
from spark_dl_ml._tasks.pretrained import GENERATE
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml.preprocess import Prompts, Tokenize
from spark_dl_ml.preprocess._text import fast_tokenizer

__all__ = ["TextGenerator"]

_ROWS_TO_SORT = 2048
_CONVERSATION = {"role": types.StringType(), "content": types.StringType()}


def _generate_keywords(value: Any) -> dict[str, Any]:
    """Keep a `GenerationConfig` as a dict, which can be saved."""
    keywords = to.keywords({"generation_config": value} if _is_config(value) else value)
    return {name: v.to_diff_dict() if _is_config(v) else v for name, v in keywords.items()}


def _is_config(value: Any) -> bool:
    return any(each.__name__ == "GenerationConfig" for each in type(value).__mro__)


def _chat(value: Literal["auto"] | bool) -> str | bool:
    return to.one_of("auto")(value) if isinstance(value, str) else to.flag(value)


class GenerationParams(stubs.GenerationParams, PretrainedParams):
    """TextGenerator, and HuggingFaceEstimator for text generation"""

    systemPrompt = AutoParam("The instruction before each conversation that has none.", to.text)
    chat = AutoParam(
        "Whether the tokenizer's chat template is applied. 'auto' does so for a conversation, with "
        "systemPrompt, and where model is the name or folder of a model that has a template.",
        _chat,
        "auto",
    )
    outputSchema = AutoParam(
        "Spark's DDL. The model writes only JSON of that shape, and each field becomes a column.",
        to.text,
    )
    choices = AutoParam("The model can write only one of these.", to.list_of(to.text))
    finishReasonCol = AutoParam(
        "'stop', or 'length' if maxNewTokens cut the answer short.", to.text
    )
    maxNewTokens = AutoParam("The most tokens to write for a row.", to.whole(1), 64)
    generateParams = AutoParam(
        "Keyword arguments for the model's generate, such as do_sample, or a GenerationConfig.",
        _generate_keywords,
        {},
    )

    def _prompts(self, tokenize: Tokenize, tokenizer: Any, schema: Schema | None) -> Prompts:
        is_conversation = bool(schema and self._is_conversation(schema))
        needs_chat = is_conversation or bool(self.getSystemPrompt())
        has_template, chat = bool(getattr(tokenizer, "chat_template", None)), self.getChat()
        if chat == "auto":
            chat = needs_chat or (has_template and self.isSet(self.model))
        if (needs_chat and not chat) or (chat and not has_template):
            problem = "the tokenizer has none" if chat else "chat is False"
            raise ConfigError(
                f"chat, systemPrompt and conversations need a chat template, but {problem}. Write "
                "the instruction into promptTemplate."
            )
        return Prompts(
            tokenize=tokenize,
            template=self.getPromptTemplate(),
            system=self.getSystemPrompt(),
            chat=tokenizer if chat else None,
        )

    def _is_conversation(self, schema: Schema) -> bool:
        if self.getPromptTemplate():
            return False
        kind = schema.type_of(name := self.getFeaturesCol(), "featuresCol")
        fields = getattr(getattr(kind, "elementType", None), "fields", ())
        if _CONVERSATION.items() <= {each.name: each.dataType for each in fields}.items():
            return True
        if not isinstance(kind, types.StringType):
            raise DataError(
                f"featuresCol names column {name!r}, of type {kind.simpleString()[:60]}, but takes "
                "strings, or conversations as array<struct<role: string, content: string>>."
            )
        return False


class TextGenerator(stubs.TextGenerator, ModelByName, GenerationParams):
    """Writes an answer for each row: a string, one of the `choices`, or typed columns.

    `model` is a name or a folder. It may also be a Hugging Face model that has `generate`, or a
    `TorchModel` with one, beside its `tokenizer`. It is greedy by default.

    >>> TextGenerator(model=name, promptTemplate="Which city? {review}", outputSchema="city string")
    """

    seed = AutoParam("Seeds sampling, together with each prompt.", to.whole(0), 0)
    inferenceBatchSize = AutoParam(
        "The most prompts in a batch. If unset, it follows the device's free memory.", to.whole(1)
    )

    def __init__(
        self, *, tokenizer: Any = None, **params: Unpack[stubs.TextGeneratorKeywords]
    ) -> None:
        model: Any = params.get("model")
        is_name = isinstance(model, str | PathLike)
        super().__init__(**params | {"model": model if is_name else None})
        if tokenizer is None and (is_name or model is None):
            return
        if is_name and str(tokenizer) == fspath(model):
            return
        network = model.getModel() if isinstance(model, TorchModel) else model
        if not hasattr(network, "generate") or tokenizer is None:
            raise ConfigError(
                "TextGenerator needs a name alone, or a tokenizer and a model that has generate, "
                f"such as an AutoModelForCausalLM. It got {tokenizer!r:.40} and a "
                f"{type(network).__name__}."
            )
        whole = None if isinstance(tokenizer, Tokenize) else fast_tokenizer(tokenizer)
        scorer = TorchModel(model=network, preprocess=Tokenize(whole) if whole else tokenizer)
        self._by_source[self._source] = Loaded(GENERATE, scorer, whole)

    def _load(self) -> Loaded:
        source = self._pretrained
        return Loaded.of(GENERATE, source.trained_network(GENERATE), source.processor(GENERATE))

    def _set_up(self, scorer: TorchModel) -> None:
        scorer.setParams(outputSchema=None, inferenceBatchSize=_ROWS_TO_SORT)
        self._use_template_columns(scorer)

    def _follow_schema(self, scorer: TorchModel, schema: Schema | None) -> None:
        prompts = self._prompts(scorer.getPreprocess(), self._loaded.processor, schema)
        data_type, fields, columns = self._answer_form()
        if reason := self.getFinishReasonCol():
            fields = [*fields, (reason, pa.string())]
        if not fields or len({name.lower() for name, _ in fields}) < len(fields):
            raise ConfigError("The output columns need names, which differ from each other.")
        step = partial(
            prompts.write,
            options=self._generate_options(),
            seed=self.getSeed(),
            most_rows=self.getInferenceBatchSize(),
            data_type=data_type,
            choices=self.getChoices() or [],
            columns=columns,
            reason_column=reason,
            widens=self.isSet(self.model),
        )
        scorer.setParams(preprocess=prompts, predictStep=step, predictionCol=None)
        scorer._step_heads = typed_heads(fields)

    def _answer_form(self) -> tuple[Any, list[tuple[str, Any]], list[str] | None]:
        """Return the answer's type, the output's fields, and the column for a whole answer."""
        ddl, columns = self.getOutputSchema(), list(filter(None, [self.getPredictionCol()]))
        if ddl and self.getChoices():
            raise ConfigError("Both outputSchema and choices are set. Set one of them to None.")
        fields = fields_of(ddl) if ddl else [(UNNAMED, None)]
        is_bare = fields[0][0] == UNNAMED
        data_type = fields[0][1] if is_bare else pa.struct(fields)
        if answers.grammar(data_type, self.getChoices() or []):
            self._check_constraint(data_type)
        if is_bare:
            return data_type, [(name, data_type or pa.string()) for name in columns], columns
        warn_if_set(self, ["predictionCol"], "where outputSchema names the columns")
        return data_type, fields, None

    def _check_constraint(self, data_type: Any) -> None:
        require("llguidance", "outputSchema or choices")
        options = self.getGenerateParams()
        if (options.get("generation_config", {}) | options).get("num_beams", 1) > 1:
            raise ConfigError("outputSchema and choices cannot be combined with num_beams.")
        tokenizer = self._model.getPreprocess()._encoder.tokenizer
        braces = ["{}"] * ("struct" in str(data_type))
        for text in self.getChoices() or braces:
            if tokenizer.decode(tokenizer.encode(text).ids).strip() != text.strip():
                raise ConfigError(
                    f"This model's tokenizer cannot write {text!r}, which outputSchema or choices "
                    "needs. Choose another model, or a plain type such as 'int'."
                )

    def _generate_options(self) -> dict[str, Any]:
        options = self.getGenerateParams()
        if taken := {"max_new_tokens", "max_length"} & options.keys():
            raise ConfigError(f"generateParams has {min(taken)!r}. Set maxNewTokens instead.")
        config = options.get("generation_config") or {}
        if self.isSet(self.seed) and not (config | options).get("do_sample"):
            warn("seed does nothing, as generateParams has no do_sample.")
        if self.isSet(self.maxNewTokens) or not config.get("max_new_tokens"):
            return options | {"max_new_tokens": self.getMaxNewTokens()}
        return options

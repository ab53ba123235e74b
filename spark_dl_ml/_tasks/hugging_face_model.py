"""The stage that applies a Hugging Face model, and how it sets up a `TorchModel` for each task."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from spark_dl_ml._data import images
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.outputs import warn_if_set
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.groups import FeatureParams, ModelOnlyParams, OutputParams
from spark_dl_ml._network.heads import UNNAMED, Head, typed_heads
from spark_dl_ml._tasks.by_name import Loaded, ModelByName, PretrainedParams
from spark_dl_ml._tasks.pretrained import (
    EMBED_IMAGE,
    EMBED_TEXT,
    GENERATE,
    IMAGE,
    SPEECH,
    TAGS,
    TEXT,
    ZERO_SHOT,
)
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml.preprocess import Tokenize

__all__ = ["HuggingFaceModel"]

_TASKS = (EMBED_TEXT, EMBED_IMAGE, TEXT, IMAGE, ZERO_SHOT, TAGS, SPEECH)
_ENTITY = {"label": "string", "text": "string", "start": "int32", "end": "int32", "score": "double"}
_ENTITIES = pa.list_(pa.struct(_ENTITY.items()))


class HuggingFaceParams(stubs.HuggingFaceParams, PretrainedParams):
    """HuggingFaceModel and HuggingFaceEstimator"""

    featuresCols = FeatureParams.featuresCols.with_default(
        None, "Instead of featuresCol: two columns of texts, to classify as pairs."
    )
    probabilityCol = OutputParams.probabilityCol
    rawPredictionCol = OutputParams.rawPredictionCol
    predictedLabelCol = OutputParams.predictedLabelCol.with_default("predictedLabel")
    threshold = OutputParams.threshold
    thresholds = OutputParams.thresholds
    labelIndexCol = OutputParams.labelIndexCol

    def _use_template(self, general: Any) -> None:
        if template := self.getPromptTemplate():
            if not isinstance(tokenize := general.getPreprocess(), Tokenize):
                raise ConfigError("promptTemplate is for a model that embeds or classifies texts.")
            self._use_template_columns(general)
            general.setPreprocess(tokenize._with(_template=template))

    def _check_columns(self, task: str, names: list[str], schema: Schema, words: bool) -> None:
        """Refuse features that the task cannot take. A tagger may take arrays of `words`."""
        if self.getPromptTemplate():
            return
        found = [schema.type_of(name, "featuresCol").simpleString() for name in names]
        if task in (IMAGE, EMBED_IMAGE, SPEECH):
            wanted = "a column of files' bytes, as spark.read.format('binaryFile') has in content"
            suits = found == ["binary"] or (task != SPEECH and "nChannels:" in "".join(found))
        elif words:
            wanted, suits = "a column of arrays of words", found == ["array<string>"]
        else:
            wanted = "a column of strings" + ", or two as featuresCols" * (task == TEXT)
            suits = found == ["string"] or (task == TEXT and found == ["string"] * 2)
        if not suits:
            given = ", ".join(f"{n!r} ({kind[:40]})" for n, kind in zip(names, found, strict=True))
            raise DataError(f"task {task!r} takes {wanted}, but the features are {given}.")


class HuggingFaceModel(stubs.HuggingFaceModel, ModelByName, HuggingFaceParams):
    """Applies a model from the Hugging Face Hub, or from a folder, to a column.

    It embeds or classifies texts and images, finds entities, or transcribes speech, and gives what
    the model's makers get from it. Only the driver needs the Hub, and a saved stage needs none.

    >>> HuggingFaceModel(model="dslim/bert-base-NER", featuresCol="text").transform(df)
    """

    task = AutoParam(
        "As transformers names it. If unset, the one that the model was trained for.",
        to.one_of(*_TASKS),
    )
    candidateLabels = AutoParam("The classes for zero-shot classification.", to.list_of(to.text))
    hypothesisTemplate = AutoParam(
        "What a text is to imply, with {} for the candidate.", to.text, "This example is {}."
    )
    labelCol = ModelOnlyParams.labelCol

    @property
    def labels(self) -> list[Any]:
        """A classifier's classes, in the order of `probability`."""
        scorer = self._scorer(None)
        return scorer.labels if scorer._heads else []

    def getModel(self) -> Any:
        """Return a copy of the network, on the CPU. `getOrDefault("model")` gives its name."""
        network = super().getModel()
        return network.classifier if type(network).__name__ == "OneLogit" else network

    @property
    def _source(self) -> tuple[Any, ...]:
        task = self.getTask() or (ZERO_SHOT if self.getCandidateLabels() else None)
        return *super()._source, task

    def _set_up(self, scorer: TorchModel) -> None:
        task, helper = self._loaded.task, scorer.getPreprocess()
        if task == ZERO_SHOT:
            self._pair_with_candidates(scorer)
        else:
            warn_if_set(self, ["candidateLabels", "hypothesisTemplate"], f"for task {task!r}")
        if task == TAGS:
            scorer.setPredictStep(helper.find)._step_heads = typed_heads([(UNNAMED, _ENTITIES)])
        if task == SPEECH:
            scorer.setParams(predictStep=helper.transcribe, outputSchema="string")
        if task in (TAGS, SPEECH):  # Their inputs' size says nothing of the network's memory.
            scorer.setInferenceBatchSize(self.getInferenceBatchSize() or 8)
        self._use_template(scorer)

    def _pair_with_candidates(self, scorer: TorchModel) -> None:
        labels, template = tuple(self.getCandidateLabels() or ()), self.getHypothesisTemplate()
        if not 2 <= len(set(labels)) == len(labels) or "{}" not in template:
            raise ConfigError(
                f"task {ZERO_SHOT!r} needs two or more different candidateLabels, and a "
                "hypothesisTemplate that has {} in it."
            )
        hypotheses = [template.replace("{}", label) for label in labels]
        scorer.setPreprocess(scorer.getPreprocess()._with(_hypotheses=hypotheses))
        scorer._heads = (replace(_classes(labels), key=UNNAMED),)

    def _follow_schema(self, scorer: TorchModel, schema: Schema | None) -> None:
        if schema is None:
            return
        task, names = self._loaded.task, [n for entry in scorer._feature_names() for n in entry]
        words = task == TAGS and schema.type_of(names[0], "featuresCol").typeName() == "array"
        if words:
            tags = list(scorer._network.class_names)
            tokenize = Tokenize(self._loaded.processor, labels="tags of the words", tags=tags)
            scorer.setParams(preprocess=tokenize, predictStep=tokenize.tagWords)
            scorer._step_heads = typed_heads([(UNNAMED, pa.list_(pa.string()))])
        self._check_columns(task, names, schema, words)

    def _load(self) -> Loaded:
        # This imports torch, which naming a stage must not.
        from torch.nn import Sigmoid

        from spark_dl_ml.models import ImageEmbedder, OneLogit, TextEmbedder

        source = self._pretrained
        task = self._source[-1] or source.own_task
        if task is None or task == GENERATE:
            raise ConfigError(
                f"model {source.name!r} is a {source.config.architectures}. Set task to one of "
                f"{list(_TASKS)}, or to write text use TextGenerator."
            )
        if task == EMBED_TEXT:
            tokenizer = source.processor(task)
            maker = source.of_sentence_transformers("SentenceTransformer").float()
            embedder = TextEmbedder(maker, normalize=type(maker[-1]).__name__ == "Normalize")
            return Loaded.of(task, embedder, tokenizer, _numbers(len(maker.encode(""))))
        network, processor = source.trained_network(task).float(), source.processor(task)
        config, head = network.config, None
        if task == EMBED_IMAGE:
            network = ImageEmbedder(network)
            blank = processor(images=images.pillow().new("RGB", (64, 64)), return_tensors="pt")
            head = _numbers(network(**blank).shape[1])
        elif task == ZERO_SHOT:
            network = OneLogit(network, _entailment(config))
        elif task in (TEXT, IMAGE) and _gives_one_score(config):
            # One output ends in a sigmoid, unless the files of a reranker say otherwise.
            ending = task == TEXT and source.of_sentence_transformers("CrossEncoder").activation_fn
            network, head = OneLogit(network, 0, ending or Sigmoid()), _numbers(1)
        elif task in (TEXT, IMAGE):
            head = head_of(config)
        return Loaded.of(task, network, processor, head)


def _gives_one_score(config: Any) -> bool:
    return config.num_labels == 1 and config.problem_type != "regression"


def head_of(config: Any) -> Head:
    """Read a classifier's logits as transformers' pipeline does."""
    names = tuple(config.id2label[index] for index in range(config.num_labels))
    if config.problem_type == "regression":
        return replace(_numbers(len(names)), key="logits")
    is_multilabel = config.problem_type == "multi_label_classification"
    return replace(_classes(names), task="multilabel" if is_multilabel else "classification")


def _classes(names: tuple[str, ...]) -> Head:
    shape = (len(names),)
    return Head(key="logits", shape=shape, link="logits", task="classification", class_names=names)


def _numbers(count: int) -> Head:
    return Head(key=UNNAMED, shape=(count,), task="regression")


def _entailment(config: Any) -> int:
    for index, name in config.id2label.items():
        if name.lower().startswith("entail"):
            return index
    raise ConfigError(
        f"task {ZERO_SHOT!r} needs a model that has the label 'entailment', such as "
        f"facebook/bart-large-mnli. This one has {list(config.id2label.values())[:5]}."
    )

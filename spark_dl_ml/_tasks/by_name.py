"""What the stages that take a Hugging Face model by name share: Params, loading and saving."""

from dataclasses import dataclass, replace
from itertools import filterfalse
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyspark.sql import types

from spark_dl_ml._data import templates
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.groups import OutputParams, RunParams
from spark_dl_ml._ml.persistence import SavedStage
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.pickling import Pickler, Unpickler
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._tasks.base import TaskModel
from spark_dl_ml._tasks.pretrained import (
    EMBED_IMAGE,
    EMBED_TEXT,
    GENERATE,
    IMAGE,
    SPEECH,
    TAGS,
    Pretrained,
)
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml.preprocess import Entities, ProcessImages, Speech, Tokenize

_PROCESSOR_FILE = "processor.pkl"


class PretrainedParams(stubs.PretrainedParams, HasParams):
    """The stages that take a Hugging Face model by name"""

    model = AutoParam("A name on the Hugging Face Hub, or a folder on the driver.", to.path)
    revision = AutoParam("The branch, tag or commit to take from the Hub.", to.text)
    trustRemoteCode = AutoParam("Whether to run code that comes with the model.", to.flag, False)
    featuresCol = AutoParam("The texts, or the files' bytes.", to.text, "features")
    promptTemplate = AutoParam(
        "Instead of featuresCol: a text that names columns in braces, as 'query: {text}' does.",
        templates.checked,
    )
    predictionCol = OutputParams.predictionCol
    handleInvalid = AutoParam(
        "For a null, a corrupt file or a prompt that is too long: 'error', 'skip' the row, or "
        "'keep' it with null outputs. Under the last two, a fit drops it.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    errorCol = OutputParams.errorCol
    inferenceBatchSize = RunParams.inferenceBatchSize
    device = RunParams.device
    precision = AutoParam(
        "'auto' is 'bf16' on a GPU that has it, and else 'fp32'.",
        to.one_of("auto", "fp32", "tf32", "bf16", "fp16"),
        "auto",
    )

    @property
    def _pretrained(self) -> Pretrained:
        if not (name := self.getOrDefault("model")):
            raise ConfigError("model is required: a name on the Hugging Face Hub, or a folder.")
        return Pretrained(name, self.getRevision(), self.getTrustRemoteCode())

    def _check_template(self, schema: Schema) -> None:
        for name in filterfalse(schema.has, templates.columns_of(self.getPromptTemplate() or "")):
            raise DataError(
                f"promptTemplate names column {name!r}, which does not exist. For a brace itself, "
                "write {{ or }}."
            )

    def _use_template_columns(self, general: Any) -> None:
        """Have a `TorchModel` or `TorchEstimator` take the template's columns as its features."""
        if not (template := self.getPromptTemplate()):
            return
        names, has_own = templates.columns_of(template), self.isSet(self.featuresCol)
        if general.isSet("featuresCols") or (has_own and self.getFeaturesCol() not in names):
            raise ConfigError(f"promptTemplate names the columns {names}. Unset the others.")
        general.setParams(featuresCol=None, featuresCols=names)


@dataclass(frozen=True)
class Loaded:
    task: str
    model: TorchModel
    processor: Any

    @classmethod
    def of(cls, task: str, network: Any, processor: Any, head: Head | None = None) -> "Loaded":
        model = TorchModel(model=network, preprocess=preprocess_for(task, processor), task="auto")
        model._heads = (head,) if head else ()
        return cls(task, model, processor)


def preprocess_for(task: str, processor: Any) -> Any:
    helpers = {IMAGE: ProcessImages, EMBED_IMAGE: ProcessImages, TAGS: Entities, SPEECH: Speech}
    return helpers.get(task, Tokenize)(processor)


class ModelByName(TaskModel, PretrainedParams):
    """Loads its model when it is first needed, and saves it whole."""

    _by_source: dict[tuple[Any, ...], Loaded]
    """What it has loaded. Its copies share this, so a search loads each model once."""

    if not TYPE_CHECKING:  # Or this would hide the stub's keywords.

        def __init__(self, **params: Any) -> None:
            super().__init__(**params)
            self._by_source = {}

    def getModel(self) -> Any:
        """Return a copy of the network, on the CPU. `getOrDefault("model")` gives its name."""
        return self._model.getModel()

    def savePretrained(self, folder: str | PathLike[str]) -> None:
        """Write a folder on the driver that `from_pretrained` opens.

        Of a language model that was tuned with `lora`, that is the adapter alone.
        """
        if self._loaded.task in (EMBED_TEXT, EMBED_IMAGE):
            raise ConfigError("savePretrained would lose an embedding's pooling. Call save.")
        Path(folder).mkdir(parents=True, exist_ok=True)  # Given a file, transformers only logs.
        for part in (self.getModel(), self._loaded.processor):
            if part is not None:
                part.save_pretrained(fspath(folder))

    def _load(self) -> Loaded:
        raise NotImplementedError

    def _follow_schema(self, scorer: TorchModel, schema: Schema | None) -> None:
        """Check or adapt to the features' types, if those are known."""
        raise NotImplementedError

    @property
    def _source(self) -> tuple[Any, ...]:
        return self.getOrDefault("model"), self.getRevision()

    @property
    def _loaded(self) -> Loaded:
        if self._source not in self._by_source:
            if any(each.model.history for each in self._by_source.values()):
                raise ConfigError("A fine-tuned model keeps its model, revision and task.")
            self._by_source[self._source] = self._load()
        return self._by_source[self._source]

    @property
    def _model(self) -> TorchModel:
        return self._loaded.model

    def _follow_data(self, scorer: TorchModel, data: Any) -> None:
        names = [name for entry in scorer._feature_names() for name in entry]
        fitted, scorer._fields, schema = scorer._fields, [], None
        if data is None:
            is_file = self._loaded.task in (IMAGE, EMBED_IMAGE, SPEECH)
            kind = types.BinaryType() if is_file else types.StringType()
            usual = {name: types.StructField(name, kind).jsonValue() for name in names}
            scorer._fields = [*(usual | {each["name"]: each for each in fitted}).values()]
            schema = Schema(types.StructType.fromJson({"fields": scorer._fields}), None)
        elif isinstance(data, pd.DataFrame):
            # A column of nulls has no type.
            if data.filter(names).notna().any().all():
                schema = Schema.of_pandas(data, [names], [])
        elif hasattr(data, "sparkSession"):
            self._check_template(schema := Schema.of(data))
        self._follow_schema(scorer, schema)

    def _contents(self) -> SavedStage:
        files: Files = {_PROCESSOR_FILE: Pickler.dumps(self._loaded.processor, "The processor")}
        return replace(super()._contents(), files=files, facts={"task": self._loaded.task})

    def _restore(self, contents: SavedStage) -> None:
        # A TextGenerator of format 2 has neither a processor nor a task.
        saved = contents.files.get(_PROCESSOR_FILE)
        task, processor = contents.facts.get("task", GENERATE), saved and Unpickler.loads(saved)
        source = self._set(**contents.params)._source
        self._by_source[source] = Loaded(task, contents.stages["model"], processor)

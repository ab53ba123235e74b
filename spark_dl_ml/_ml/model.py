"""The Model that each framework's extends: a network, its heads, and the Params for scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import prod
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
from pyspark.ml import Model
from pyspark.ml.linalg import DenseVector
from pyspark.sql import DataFrame, Row, types
from typing_extensions import Self, Unpack

from spark_dl_ml._data import encode_table
from spark_dl_ml._data.columns import check_size
from spark_dl_ml._data.encode_table import ENCODING_FILE, EncodeTable
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._frames import raw_table
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml import exporting, plots, probing
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._ml.features import resolve_features
from spark_dl_ml._ml.fit_params import ShowsFitParams
from spark_dl_ml._ml.mlflow_runs import LoggedFit
from spark_dl_ml._ml.outputs import plan_scoring, predict_step_of
from spark_dl_ml._ml.params.groups import ModelParams
from spark_dl_ml._ml.params.keywords import ModelKeywords
from spark_dl_ml._ml.persistence import Persistent, SavedStage, StageReader
from spark_dl_ml._ml.transform import transform
from spark_dl_ml._network import ignored
from spark_dl_ml._network.builder import build_network, check_model
from spark_dl_ml._network.features import Features, narrow_features
from spark_dl_ml._network.framework import (
    Framework,
    OwnCode,
    PackedNetwork,
    check_precision,
    load_framework,
)
from spark_dl_ml._network.heads import UNNAMED, Head, Role, task_heads
from spark_dl_ml._network.inputs import adapted, match_inputs, sample_batch
from spark_dl_ml._network.pickling import (
    CODE_FILE,
    PREDICT_STEP_FILE,
    PREPROCESS_FILE,
    Pickler,
    Unpickler,
)
from spark_dl_ml._predict.frames import score_frame
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.predictor import ScoringPlan, open_predictor
from spark_dl_ml._predict.steps import PredictStep

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class NetworkModel(Model, ModelParams, ShowsFitParams, Persistent):
    _framework: ClassVar[str]
    _other_defaults = (("task", "raw"),)
    _runs_own_code = True  # Horovod's models call forward alone.

    history: list[dict[str, Any]]
    """For each epoch: `epoch`, `loss`, the metrics, their `val_` twins, `rows` and timings."""

    def __init__(self, *, model: Any = None, **params: Unpack[ModelKeywords]) -> None:
        super().__init__()
        self._set(**params)
        self.history = []
        self._heads: tuple[Head, ...] = ()  # Known only for a network that was fitted here.
        self._fields: list[dict[str, Any]] = []  # Likewise, the feature columns' types.
        self._inputs: list[dict[str, Any]] = []  # Likewise, the network's inputs.
        self._label_keys: list[str] = []  # Likewise, the labels that `preprocess` takes or makes.
        self._logged = LoggedFit()  # Likewise, its run in MLflow.
        self._packed: PackedNetwork | None = None
        self._keeps_order = False  # An earlier release trained by position, whatever the names.
        if model is not None:
            self._take(model)

    def setParams(self, **params: Unpack[ModelKeywords]) -> Self:
        """Set several Params by name."""
        return self._set(**params)

    def getModel(self) -> Any:
        """Return a copy of the network, on the CPU."""
        return load_framework(self._framework).unpack(self._network.files)[0]

    @property
    def labels(self) -> list[Any]:
        """A classifier's classes, in the order of `probability`."""
        heads = self._heads or probing.heads_of_made_up_columns(
            load_framework(self._framework), self._as_scored, self
        )
        (first, *_), task = task_heads(heads), self.getTask()
        return list(self._named(first if task == "auto" else replace(first, task=task)).classes)

    @property
    def numClasses(self) -> int:
        """The number of `labels`, or -1 if they are unknown."""
        return len(self.labels) or -1

    @property
    def numFeatures(self) -> int:
        """The values in a row, or with `preprocess` the feature columns. -1 if that is unknown."""
        if self.getPreprocess() is not None:
            return sum(map(len, self._feature_names()))
        shapes: list[Any] = self.getInputShapes() or [None]
        return -1 if None in shapes else sum(prod(each) for each in shapes)

    def predict(self, frame: Any) -> Any:
        """Score a pandas DataFrame in this process, and return the output columns.

        Vectors come back as lists. An invalid row that `transform` would skip has nulls. For one
        row, as a Vector, a Row or a dict, it returns the prediction itself, as MLlib's models do.
        """
        if not isinstance(frame, pd.DataFrame):
            return self._predict_row(frame, "prediction")
        scoring = self._plan(Schema.of_pandas(frame, self._feature_names(), self._fields))
        frame = raw_table.with_session_zone(frame, scoring.columns)
        with open_predictor(scoring, None, turn=0) as predict:
            return score_frame(scoring, predict, frame)

    def predictRaw(self, value: Any) -> DenseVector:
        """Return `rawPrediction` for one row: a Vector, a Row or a dict."""
        return self._predict_row(value, "rawPrediction")

    def predictProbability(self, value: Any) -> DenseVector:
        """Return `probability` for one row: a Vector, a Row or a dict."""
        return self._predict_row(value, "probability")

    def plotHistory(self, metric: str = "loss", ax: "Axes | None" = None) -> "Axes":
        """Plot an entry of `history` and its `val_` twin by epoch, with matplotlib."""
        return plots.plot_history(self.history, metric, ax)

    def logModel(self, name: str, dataset: DataFrame | None = None, **options: Any) -> Any:
        """Log an MLflow pyfunc model that needs neither Spark nor Java, and return its `ModelInfo`.

        It takes the feature columns as they were in `fit`, or as they are in `dataset`, with arrays
        for Vectors. `options`, such as `registered_model_name`, go to `mlflow.pyfunc.log_model`.
        """
        require("mlflow", "logModel")
        from spark_dl_ml._ml.log_model import log_model, with_own_record

        if dataset is None and not self._fields:
            raise ConfigError(
                "This network was not fitted here, so its columns' types are unknown. Pass a "
                "DataFrame that it can score: logModel(name, dataset)."
            )
        if dataset is None:
            schema = Schema(types.StructType.fromJson({"fields": self._fields}), None)
        else:
            schema = Schema.of(dataset)
        return log_model(name, self._plan(schema), with_own_record(name, self._logged, options))

    def exportOnnx(self, path: str | PathLike[str], dataset: DataFrame | None = None) -> None:
        """Write the network, without `preprocess`, as an ONNX file on the driver.

        A network that was not fitted here needs a `dataset` that it can score, to show its inputs.
        """
        framework, network, inputs = load_framework(self._framework), self.getModel(), self._inputs
        if self.isSet(self.predictStep):
            warn("predictStep does nothing in exportOnnx, which writes the network's forward pass.")
        if layer := self.getOutputLayer():
            network = framework.cut_at(network, layer)
        network = framework.as_scored(network, self._own_code)
        if dataset is not None:
            features = self._features(Schema.of(dataset), "error")
            features = narrow_features(features, self._network.float_type)
            first = Engine.of(dataset.sparkSession).first_rows(dataset, features.columns)
            sample = first and sample_batch(first.table, features.columns, first.shapes)
            if not sample:
                raise DataError("The first rows of dataset are all invalid. Filter them out.")
            inputs = exporting.describe_inputs(
                match_inputs(framework, network, features, sample).inputs
            )
        if not inputs:
            raise ConfigError(
                "This network was not fitted here, so its inputs are unknown. Pass a DataFrame "
                "that it can score: exportOnnx(path, dataset)."
            )
        exporting.export(framework, network, inputs, Path(path))

    @classmethod
    def load(
        cls, path: Any, model: Any = None, preprocess: Any = None, predictStep: Any = None
    ) -> Self:
        """Load a saved model. This runs the code in it, so load only what you trust.

        Given `model`, the saved weights go into a copy of that network, and the saved network's
        code is not run. `preprocess` and `predictStep` likewise replace the saved ones. These open
        a model which another version of Python saved.
        """
        return StageReader(cls, model=model, preprocess=preprocess, predictStep=predictStep).load(
            path
        )

    @property
    def _network(self) -> PackedNetwork:
        if self._packed is None:
            raise ConfigError(f"{type(self).__name__} has no network. Pass one as model, or fit.")
        return self._packed

    @property
    def _own_code(self) -> OwnCode:
        """A `predict_step` gives the raw output. A task needs scores, which it may not return."""
        if self.getPredictStep() is not None or not self._runs_own_code:
            return "none"
        tasks = {head.task for head in self._heads} or {self.getTask()}
        # Before format 3, which brought the fit's Params, a fit took the heads from forward.
        is_raw = tasks <= {"raw", "auto"} and bool(self._fitted_with or not self._heads)
        return "all" if is_raw and not self.getOutputLayer() else "hooks"

    def _as_scored(self) -> Any:
        return load_framework(self._framework).as_scored(self.getModel(), self._own_code)

    def _take(self, model: Any) -> None:
        framework = load_framework(self._framework)
        if not framework.is_network(network := framework.adopt(model)):
            raise ConfigError(f"model must be a built {framework.name} network, not {network!r}.")
        for warning in ignored.unused_method_warnings(
            network, framework.unused_methods(network), False
        ):
            warn(warning, stacklevel=3)
        self._set(
            inferenceBatchSize=self.getInferenceBatchSize() or framework.declared_rows(network)
        )
        self._packed = PackedNetwork(
            framework.name, framework.pack(network, {}), framework.float_type(network)
        )

    def _predict_row(self, value: Any, role: Role) -> Any:
        names = list(chain(*self._feature_names()))
        if isinstance(value, Row | Mapping):
            row = value.asDict(recursive=True) if isinstance(value, Row) else value
        elif hasattr(value, "columns") or isinstance(value, pd.Series):
            raise DataError(
                "One row is a Vector, a Row or a dict. For a pandas DataFrame call predict, and "
                "for one of Spark's call transform."
            )
        elif len(names) == 1:
            row = {names[0]: value}
        else:
            raise DataError(f"The model takes the columns {names}. Pass them as a dict or a Row.")
        only = dict.fromkeys(("predictionCol", "probabilityCol", "rawPredictionCol"), "")
        model = self.copy()._set(**only | {f"{role}Col": role}, errorCol=None)
        frame = pd.DataFrame({name: [cell] for name, cell in row.items()})
        scored = model.predict(frame).drop(columns=self._predicted_label_col(), errors="ignore")
        if scored.columns.empty:
            raise ConfigError(f"This model has no {role}. Set task, if its output is classes.")
        (cells,) = scored.to_dict("records")
        if role != "prediction":
            cells = {name: each and DenseVector(each) for name, each in cells.items()}
        return Row(**cells) if len(cells) > 1 else cells.popitem()[1]

    def _named(self, head: Head) -> Head:
        """Give a classifier the names from its network's config, unless its label had some."""
        if head.task != "classification" or head.class_names:
            return head
        names = self._network.class_names
        suits = len(names) > 1 and (head.shape is None or head.width == len(names))
        return replace(head, class_names=names) if suits else head

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return transform([self], self, dataset)

    def _plan(self, schema: Schema) -> ScoringPlan:
        return plan_scoring([self._spec(schema, self.getHandleInvalid())], self)

    def _features(self, schema: Schema, handle_invalid: str, prefix: str = "") -> Features:
        passes_nulls = "pass" in (handle_invalid, self.getHandleInvalid())
        if isinstance(encoder := self.getPreprocess(), EncodeTable):
            encoder._check_learned()
        params, framework = self._for_chosen_inputs(), load_framework(self._framework)
        features = resolve_features(
            params, schema, framework, prefix, self._label_keys, passes_nulls
        )
        features = replace(features, keeps_order=self._keeps_order)
        if features.preprocess is None:
            return features
        has_step = self.getPredictStep() is not None
        preprocess = adapted(features.preprocess, self.getModel)
        return replace(features, preprocess=preprocess.for_scoring(self._label_keys, has_step))

    def _for_chosen_inputs(self) -> Self:
        """Narrow the fit's shapes and types, if only some of its inputs are scored."""
        fitted, chosen = [each.get("columns") for each in self._inputs], self._feature_names()
        if len(chosen) >= len(fitted) or not all(entry in fitted for entry in chosen):
            return self
        described: dict[str, Any] = {
            "inputShapes": self.getInputShapes(),
            "inputTypes": self.getInputTypes(),
        }
        return self.copy()._set(
            **{
                name: [values[fitted.index(entry)] for entry in chosen]
                for name, values in described.items()
                if len(values or ()) == len(fitted)
            }
        )

    def _spec(self, schema: Schema, handle_invalid: str, prefix: str = "") -> NetworkSpec:
        """Check the Params against the columns, and describe the network for scoring."""
        network, framework = self._network, load_framework(self._framework)
        features = self._features(schema, handle_invalid, prefix)
        step = predict_step_of(self, framework)
        check_precision(self.getPrecision(), network.float_type)
        shapes = () if features.preprocess else features.shapes or ()
        for columns, shape in zip(features.entries, shapes, strict=False):
            known = {column.key: column.shape for column in columns if column.shape is not None}
            if shape is not None and len(known) == len(columns):
                check_size(columns, known, shape)
        return NetworkSpec(
            framework=framework.name,
            variant=framework.variant,
            network_id=network.id,
            fetch=network.files.copy,
            features=narrow_features(features, network.float_type),
            heads=tuple(map(self._named, self._find_heads(features, step))),
            batch_size=self.getInferenceBatchSize(),
            drops_invalid=handle_invalid in ("skip", "keep"),
            device=self._device(framework),
            precision=self.getPrecision(),
            step=step,
            layer=self.getOutputLayer(),
            own_code=self._own_code,
        )

    def _device(self, framework: Framework) -> str:
        if (precision := self.getPrecision()) not in framework.precisions:
            raise ConfigError(f"precision {precision!r} is only for a TorchModel. Use 'bf16'.")
        if precision != "int8":
            return self.getDevice()
        if self.getDevice() == "cuda":
            raise ConfigError("precision 'int8' is for CPUs, but device is 'cuda'. Use 'fp16'.")
        return "cpu"

    def _find_heads(self, features: Features, step: PredictStep | None) -> Sequence[Head]:
        framework, task, layer = (
            load_framework(self._framework),
            self.getTask(),
            self.getOutputLayer(),
        )
        if (step or layer) and task not in ("raw", "auto") and not self._fields:
            warn(f"task does nothing beside {'predictStep' if step else 'outputLayer'}.")
        if step:
            if layer or self.getPrecision() == "int8":
                other = "outputLayer" if layer else "precision 'int8'"
                raise ConfigError(f"predictStep cannot be combined with {other}. Unset one.")
            probing.try_step(framework, self.getModel, features, step)
            return step.heads
        if layer:
            framework.cut_at(self.getModel(), layer)  # It refuses a layer that is not there.
            return [Head(key=UNNAMED, shape=None, is_layer=True)]
        if self._heads:
            chosen = () if task == "auto" else task_heads(self._heads)
            return [replace(head, task=task) if head in chosen else head for head in self._heads]
        if self._fields and {f["name"] for f in self._fields} <= {c.name for c in features.columns}:
            raise ConfigError(
                "This network gave no output for its features alone, so transform cannot call it. "
                "Set predictStep or outputLayer, or for text use TextGenerator."
            )
        heads = probing.heads_of(framework, self._as_scored, features, self.getInferenceBatchSize())
        return [replace(head, task="raw" if task == "auto" else task) for head in heads]

    def _contents(self) -> SavedStage:
        params, files = self._values_to_save(), dict(self._network.files)
        if isinstance(params.get("preprocess"), EncodeTable):
            files[ENCODING_FILE] = encode_table.to_json(params.pop("preprocess"))
        for name, (file, pickler, _) in self._functions().items():
            if name in params:
                files[file] = pickler.dumps(params.pop(name), name)
        return SavedStage(
            params=params,
            files=files,
            facts={
                "floatType": self._network.float_type,
                "heads": [head.to_json() for head in self._heads],
                "history": self.history,
                "fields": self._fields,
                "inputs": self._inputs,
                "labelKeys": self._label_keys,
                "keepsOrder": self._keeps_order,
                "fittedWith": self._fitted_with,
            },
        )

    def _functions(self) -> dict[str, tuple[str, type[Pickler], type[Unpickler]]]:
        """Say for each Param that holds code where and how it is saved."""
        framework = load_framework(self._framework)
        return {
            "preprocess": (PREPROCESS_FILE, Pickler, Unpickler),
            "predictStep": (PREDICT_STEP_FILE, framework.pickler, framework.unpickler),
        }

    def _restore(self, contents: SavedStage, model: Any = None, **functions: Any) -> None:
        self.history, self._fields = contents.facts["history"], contents.facts.get("fields", [])
        self._inputs = contents.facts.get("inputs", [])
        self._label_keys = contents.facts.get("labelKeys", [])
        self._keeps_order = contents.facts.get("keepsOrder", bool(self.history))
        self._fitted_with = contents.facts.get("fittedWith", {})
        self._heads = tuple(map(Head.from_json, contents.facts["heads"]))
        framework, load = load_framework(self._framework), f"{type(self).__name__}.load"
        files = dict(contents.files)
        if (encoding := files.pop(ENCODING_FILE, None)) and functions.get("preprocess") is None:
            functions["preprocess"] = encode_table.from_json(bytes(encoding))
        for name, (file, _, unpickler) in self._functions().items():
            function, saved = functions.get(name), files.pop(file, None)
            if function is None and saved:
                contents.check_python(file, f"Pass it: {load}(path, {name}=function).")
                function = unpickler.loads(saved)
            self._set(**{name: function})
        if model is None:
            contents.check_python(
                CODE_FILE, f"Build the network, and pass it: {load}(path, model=net)."
            )
            self._packed = PackedNetwork(framework.name, files, contents.facts["floatType"])
        else:
            check_model(framework, model := framework.adopt(model), {})
            network = build_network(framework, model, {}, seed=0)
            framework.restore(network, files)
            self._take(network)

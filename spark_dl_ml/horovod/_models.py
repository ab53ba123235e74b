"""Horovod's models. Each scores with one of ours, and names and types outputs as Horovod did."""

import uuid
from dataclasses import replace
from typing import Any

from pyspark import sql
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, functions, types
from typing_extensions import Self

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._frames.spark_types import by_name
from spark_dl_ml._keras import model as keras_model
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.network_spec import network_spec
from spark_dl_ml._ml.outputs import output_columns
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.persistence import HoldsObjects, SavedStage
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._torch import model as torch_model
from spark_dl_ml.horovod import _params

# Horovod's constructors take these for its own use. They are accepted as None.
_INTERNAL_KEYWORDS = ("_metadata", "_floatx")


class HorovodModel(Model, _params.HorovodModelParams, HoldsObjects):
    def __init__(self, *, model: Any = None, **params: Any) -> None:
        super().__init__()
        params = {k: v for k, v in params.items() if k not in _INTERNAL_KEYWORDS or v is not None}
        self._scorer: NetworkModel | None = None
        self._network: Any = None
        self._facts: dict[str, Any] = {"features": None, "labelTypes": []}
        self.setParams(model=model, **params)

    def setParams(self, *, model: Any = None, **params: Any) -> Self:
        """Set several Params by name."""
        self._set(**params)
        return self if model is None else self.setModel(model)

    def getModel(self) -> Any:
        """Return the network, on the CPU. To score with a change to it, pass it to `setModel`."""
        if self._network is None and self._scorer is not None:
            self._network = self._scorer.getModel()
        return self._network

    def setModel(self, value: Any) -> Self:
        self._scorer, self._network = self._wrap(value), value
        self._facts = self._facts | {"features": None}
        return self

    def transform(self, df: DataFrame, params: Any = None) -> DataFrame:
        """Score `df`. This is Spark's own `transform`, under Horovod's name for the DataFrame."""
        return super().transform(df, params)

    def _adopt(
        self, fitted: NetworkModel, features: list[str], labels: list[str], schema: Schema
    ) -> None:
        label_types = [
            schema.type_of(label, "label_cols").jsonValue() if schema.has(label) else "double"
            for label in labels
        ]
        self._scorer, self._facts = fitted, {"features": features, "labelTypes": label_types}
        self._set(feature_columns=features, label_columns=labels)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        names, labels = self.getOutputCols(), self.getLabelColumns() or []
        if self._scorer is None or not self.getFeatureColumns() or len(names) != len(labels):
            raise ConfigError(
                "This needs model, feature_columns, and label_columns with an output column each."
            )
        scorer = self._scorer.copy().setPredictionCol(f"output_{uuid.uuid4().hex}")
        # A fit may have put the columns into the order of inputs that have their names.
        if self.getFeatureColumns() != self._facts["features"]:
            scorer.setFeaturesCols([*self.getFeatureColumns()])
        scorer._runs_own_code = False
        self._prepare(scorer)
        schema = Schema.of(dataset)
        schema.check_free(names, "setOutputCols")
        outputs = output_columns(scorer, network_spec(scorer, schema, "error").heads)
        if len(outputs) < len(labels):
            raise ConfigError(f"There are {len(labels)} labels, but only {len(outputs)} outputs.")
        by_label = {each.head.label: each for each in outputs}
        added = []
        for index, (label, name) in enumerate(zip(labels, names, strict=True)):
            output = by_label.get(label, outputs[index])
            wanted = self._label_type(index, label, schema) if output.head.size == 1 else None
            added.append(_as_type(by_name(output.name), wanted).alias(name))
        return scorer.transform(dataset).select("*", *added).drop(*(e.name for e in outputs))

    def _label_type(self, index: int, label: str, schema: Schema) -> types.DataType:
        if index < len(known := self._facts["labelTypes"]):
            field = {"name": label, "type": known[index], "nullable": True, "metadata": {}}
            return types.StructField.fromJson(field).dataType
        try:
            return schema.type_of(label, "label_columns")
        except DataError:
            return types.DoubleType()

    def _contents(self) -> SavedStage:
        stages = {} if self._scorer is None else {"scorer": self._scorer}
        return replace(super()._contents(), facts=self._facts, stages=stages)

    def _restore(self, contents: SavedStage) -> None:
        super()._restore(contents)
        self._facts, self._scorer = contents.facts, contents.stages.get("scorer")

    def _wrap(self, network: Any) -> NetworkModel:
        raise NotImplementedError

    def _prepare(self, scorer: NetworkModel) -> None:
        """Tell the scorer what the network does not declare."""


def _as_type(values: sql.Column, wanted: types.DataType | None) -> sql.Column:
    if wanted is None or isinstance(wanted, VectorUDT | types.ArrayType):
        return array_to_vector(values)
    is_whole = isinstance(wanted, types.IntegralType | types.BooleanType)
    return (functions.bround(values[0]) if is_whole else values[0]).cast(wanted)


class TorchModel(stubs.HorovodTorchModel, HorovodModel, _params.HorovodTorchParams):
    """Stands in for `horovod.spark.torch.TorchModel`, and adds a column `<label>__output`.

    >>> TorchModel(model=network, feature_columns=["x"], input_shapes=[[4]], label_columns=["y"])
    """

    __module__ = "spark_dl_ml.horovod"
    _framework = "torch"

    loss = AutoParam("What the network was trained with.", to.anything)
    optimizer = AutoParam("The class, settings and groups of the optimizer.", to.anything)

    def setParams(self, *, model: Any = None, optimizer: Any = None, **params: Any) -> Self:
        """Set several Params by name."""
        super().setParams(model=model, **params)
        return self if optimizer is None else self.setOptimizer(optimizer)

    def setOptimizer(self, value: Any) -> Self:
        return self._keep_optimizer(value, self.getModel())

    def getOptimizer(self) -> Any:
        """Make an optimizer for `getModel()`, with the settings that it was given and no state."""
        from spark_dl_ml._torch.training.optimizers import TorchOptimizerSpec

        kept = self.getOrDefault(self.optimizer)
        return kept and TorchOptimizerSpec(**kept).build(self.getModel())

    def _keep_optimizer(self, optimizer: Any, network: Any) -> Self:
        from spark_dl_ml._torch.training.optimizers import describe_instance

        return self._set(optimizer=vars(describe_instance(optimizer, network)))

    def _wrap(self, network: Any) -> NetworkModel:
        return torch_model.TorchModel(model=network)

    def _prepare(self, scorer: NetworkModel) -> None:
        if shapes := self.getInputShapes():
            scorer.setInputShapes(list(map(_params.without_batch_axis, shapes)))
        elif not scorer.getInputShapes():
            raise ConfigError("input_shapes is required.")
        scorer.setInputTypes(["float32"] * len(self.getFeatureColumns()))


class KerasModel(stubs.HorovodKerasModel, HorovodModel, _params.HorovodKerasParams):
    """Stands in for `horovod.spark.keras.KerasModel`, and adds a column `<label>__output`.

    >>> KerasModel(model=compiled_model, feature_columns=["x"], label_columns=["y"])
    """

    __module__ = "spark_dl_ml.horovod"
    _framework = "keras"

    def _wrap(self, network: Any) -> NetworkModel:
        scorer = keras_model.KerasModel(model=network, customObjects=self.getCustomObjects())
        shapes = [each.shape for each in load_framework("keras").declared_inputs(network, 1)]
        if None in shapes:
            raise ConfigError("model must have Inputs of fixed shapes. Use spark_dl_ml.KerasModel.")
        return scorer.setInputShapes([list(each or ()) for each in shapes])

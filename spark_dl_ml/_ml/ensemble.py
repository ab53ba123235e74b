"""The mean of several fitted models."""

from collections.abc import Sequence
from typing import Any

from pyspark.ml import Model
from pyspark.ml.param import Param
from pyspark.sql import DataFrame
from typing_extensions import Self, Unpack

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.groups import OutputParams
from spark_dl_ml._ml.persistence import Persistent, SavedStage
from spark_dl_ml._ml.transform import transform


class EnsembleModel(stubs.EnsembleModel, Model, OutputParams, Persistent):
    """Averages TorchModels and KerasModels in one pass over the rows.

    Probabilities are averaged for classification and multilabel, and the outputs themselves for
    other tasks. Each model reads its own features; the output columns are the ensemble's.

    >>> EnsembleModel(models=net.fit(train, [{net.seed: seed} for seed in range(5)]))
    """

    def __init__(
        self, *, models: Sequence[NetworkModel] = (), **params: Unpack[stubs.EnsembleModelKeywords]
    ) -> None:
        super().__init__()
        self._set(**params)
        self.models = list(models)
        for index, model in enumerate(self.models):
            if not isinstance(model, NetworkModel):
                raise ConfigError(
                    f"models takes TorchModels and KerasModels, but models[{index}] is a "
                    f"{type(model).__name__}. Of a Pipeline, pass the last stage, and put the "
                    "ensemble after the others."
                )

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        copied = super().copy(extra)
        copied.models = [model.copy(extra) for model in self.models]
        return copied

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if not self.models:
            raise ConfigError("EnsembleModel has no models. Pass some as models.")
        return transform(self.models, self, dataset)

    def _contents(self) -> SavedStage:
        stages = {f"model-{index}": model for index, model in enumerate(self.models)}
        return SavedStage(params=self._values_to_save(), stages=stages)

    def _restore(self, contents: SavedStage) -> None:
        self.models = list(contents.stages.values())

"""The search's Params."""

from collections.abc import Sequence
from typing import Any, TypedDict

from pyspark.ml import Estimator
from pyspark.ml.param import Param

from spark_dl_ml._params import converters as to
from spark_dl_ml._params.auto_param import AutoParam, HasParams, accessors


def _param_map(value: Any) -> dict[Param, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, Param) for key in value):
        raise TypeError("Expected dicts from Params to values, as ParamGridBuilder builds.")
    for param, entry in value.items():
        if getattr(param, "is_secret", False):
            param.refuse_in_grid(entry)
    return dict(value)


class SearchParams(HasParams):
    """HalvingSearch"""

    estimator = AutoParam(
        "A TorchEstimator, a KerasEstimator, or a Pipeline that ends in one.", to.anything
    )
    getEstimator, setEstimator = accessors(estimator)

    estimatorParamMaps = AutoParam(
        "The candidates, as ParamGridBuilder builds them.", to.list_of(_param_map)
    )
    getEstimatorParamMaps, setEstimatorParamMaps = accessors(estimatorParamMaps)

    metric = AutoParam("The entry of history that ranks the candidates.", to.text, "val_loss")
    getMetric, setMetric = accessors(metric)

    greaterIsBetter = AutoParam("If unset, the metric itself must say.", to.flag)
    getGreaterIsBetter, setGreaterIsBetter = accessors(greaterIsBetter)

    minEpochs = AutoParam("The epochs that every candidate gets.", to.whole(1), 1)
    getMinEpochs, setMinEpochs = accessors(minEpochs)

    reductionFactor = AutoParam(
        "Each round keeps one in so many candidates, and trains them to so many times the epochs.",
        to.number(1),
        3,
    )
    getReductionFactor, setReductionFactor = accessors(reductionFactor)


class SearchKeywords(TypedDict, total=False):
    estimator: Estimator
    estimatorParamMaps: Sequence[dict[Param, Any]]
    metric: str
    greaterIsBetter: bool | None
    minEpochs: int
    reductionFactor: float

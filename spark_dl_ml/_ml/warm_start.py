"""A fitted Model as the `model` Param: training goes on from its weights, with its features."""

from typing import Any

from pyspark.ml.param import Params

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._sources.source import Source

# The Model's values hold for a group as long as the estimator sets none of it.
_INHERITED = (("featuresCol", "featuresCols"), ("preprocess",), ("predictStep", "outputSchema"))


def going_on_from(fitted: Any, estimator: Any, source: Source) -> Any:
    """Return a copy of the estimator that has the Model's network, and Params where it has none."""
    wanted = estimator._model_class
    if not isinstance(fitted, wanted):
        raise ConfigError(
            f"model is a {type(fitted).__name__}, but {type(estimator).__name__} goes on only from "
            f"a {wanted.__name__}. Of a Pipeline or a search, pass the stage that has the network."
        )
    _check_classes(fitted, source)
    own = Params.copy(estimator)._set(model=fitted.getModel())
    groups = [group for group in _INHERITED if not any(map(own.isSet, group))]
    names = [name for group in groups for name in group]
    same_inputs = "featuresCol" in names or own._feature_names() == fitted._feature_names()
    own._keeps_order = fitted._keeps_order and same_inputs
    if "preprocess" in names and same_inputs:
        names += [name for name in ("inputShapes", "inputTypes") if not own.isSet(name)]
    return own._set(**{name: fitted.getOrDefault(name) for name in names if fitted.isSet(name)})


def _check_classes(fitted: NetworkModel, source: Source) -> None:
    """Refuse a label that an indexer has numbered anew, as it does by frequency."""
    for head in fitted._heads:
        if head.label and head.class_names and source.schema.has(head.label):
            now = source.schema.for_preprocess(head.label, "labelCol", "").class_names
            if now and now != head.class_names[: len(now)]:
                raise DataError(
                    f"Column {head.label!r} numbers its classes as {list(now)[:8]}, but model was "
                    f"fitted on {list(head.class_names)[:8]}. Index the new rows with the "
                    "StringIndexerModel of the first fit."
                )

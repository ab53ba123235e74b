"""Tries a Model's network on made-up rows, to know before any Spark job what it returns."""

from collections.abc import Callable
from typing import Any

from spark_dl_ml._data.columns import Arrays, Column, Shapes
from spark_dl_ml._errors import ConfigError, DataError, WrongResult
from spark_dl_ml._ml.params.groups import ModelParams
from spark_dl_ml._network.builder import seeded
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.heads import UNNAMED, Head
from spark_dl_ml._network.inputs import dummy_batch, match_inputs
from spark_dl_ml._predict.steps import PredictStep


def heads_of(
    framework: Framework, load: Callable[[], Any], features: Features, batch_rows: int | None
) -> tuple[Head, ...]:
    """Find the heads of a network that was trained elsewhere. That takes `inputShapes`."""
    if (made_up := _by_input_shapes(features)) is None:
        return (Head(key=UNNAMED, shape=None),)
    with seeded(framework, 0):
        return match_inputs(framework, load(), *made_up, batch_rows).heads


def heads_of_made_up_columns(
    framework: Framework, load: Callable[[], Any], params: ModelParams
) -> tuple[Head, ...]:
    """As `heads_of`, where there is no DataFrame."""
    shapes = params.getInputShapes()
    features = Features.of(
        tuple(zip(_made_up(len(shapes or [None])))), shapes, params.getInputTypes()
    )
    return heads_of(framework, load, features, params.getInferenceBatchSize())


def try_step(
    framework: Framework, load: Callable[[], Any], features: Features, step: PredictStep
) -> None:
    """Refuse a result that does not fit `outputSchema`. A failure may be for the made-up values."""
    if features.preprocess:
        return
    shapes = {column.key: column.shape for column in features.columns if column.shape is not None}
    made_up = _by_input_shapes(features)
    if len(shapes) == len(features.columns):
        made_up = features, dummy_batch(features.columns, shapes)
    if made_up is None:
        return
    try:
        with seeded(framework, 0):
            step.match(framework, load(), *made_up)
    except (ConfigError, DataError) as error:
        if isinstance(error, WrongResult):
            raise


def _made_up(inputs: int) -> list[Column]:
    keys = [f"preprocess()[{index}]" for index in range(inputs)]
    return [Column(name=key, key=key, kind="array", dtype="int64") for key in keys]


def _by_input_shapes(features: Features) -> tuple[Features, Arrays] | None:
    if features.shapes is None or None in features.shapes:
        return None
    # One column for each input stands in for those that are joined to make it.
    dummies = [
        next((column for column in entry if not column.is_integer), entry[0])
        for entry in features.entries
    ]
    if features.preprocess:
        dummies = _made_up(len(features.shapes))
    shapes: Shapes = {c.key: s or () for c, s in zip(dummies, features.shapes, strict=True)}
    features = Features(tuple((each,) for each in dummies), features.shapes, features.types)
    return features, dummy_batch(dummies, shapes)

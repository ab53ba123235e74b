"""Checks a Model's Params against the columns, and finds its outputs before any Spark job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spark_dl_ml._data.columns import Arrays, Column, Shapes, check_size
from spark_dl_ml._data.encode_table import EncodeTable
from spark_dl_ml._errors import ConfigError, DataError, WrongResult, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.features import resolve_features
from spark_dl_ml._ml.model_state import ModelState
from spark_dl_ml._ml.outputs import predict_step_of
from spark_dl_ml._network.features import Features, narrow_features
from spark_dl_ml._network.framework import Framework, check_precision, load_framework
from spark_dl_ml._network.heads import UNNAMED, Head, task_heads
from spark_dl_ml._network.inputs import adapted, dummy_batch, match_inputs
from spark_dl_ml._network.seeds import seeded
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.steps import PredictStep


def network_spec(
    model: ModelState, schema: Schema, handle_invalid: str, prefix: str = ""
) -> NetworkSpec:
    """Describe the network for scoring. `prefix` keeps its columns apart from other networks'."""
    network, framework = model._network, load_framework(model._framework)
    features = scored_features(model, schema, handle_invalid, prefix)
    step = predict_step_of(model, framework)
    check_precision(model.getPrecision(), network.float_type)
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
        heads=tuple(_with_class_names(model, head) for head in _heads(model, features, step)),
        batch_size=model.getInferenceBatchSize(),
        drops_invalid=handle_invalid in ("skip", "keep"),
        device=_device(model, framework),
        precision=model.getPrecision(),
        step=step,
        layer=model.getOutputLayer(),
        own_code=model._own_code,
    )


def scored_features(
    model: ModelState, schema: Schema, handle_invalid: str, prefix: str = ""
) -> Features:
    passes_nulls = "pass" in (handle_invalid, model.getHandleInvalid())
    if isinstance(encoder := model.getPreprocess(), EncodeTable):
        encoder._check_learned()
    params, framework = _for_chosen_inputs(model), load_framework(model._framework)
    features = resolve_features(params, schema, framework, prefix, model._label_keys, passes_nulls)
    features = replace(features, keeps_order=model._keeps_order)
    if features.preprocess is None:
        return features
    has_step = model.getPredictStep() is not None
    preprocess = adapted(features.preprocess, model.getModel)
    return replace(features, preprocess=preprocess.for_scoring(model._label_keys, has_step))


def classes_of(model: ModelState) -> list[Any]:
    """List a classifier's classes, as far as they are known without a DataFrame."""
    heads, shapes, task = model._heads, model.getInputShapes(), model.getTask()
    if not heads:
        entries = tuple(zip(_made_up_columns(len(shapes or [None]))))
        heads = _tried_heads(model, Features.of(entries, shapes, model.getInputTypes()))
    first = task_heads(heads)[0]
    first = first if task == "auto" else replace(first, task=task)
    return list(_with_class_names(model, first).labels)


def _for_chosen_inputs(model: ModelState) -> ModelState:
    """Narrow the fit's shapes and types, if only some of its inputs are scored."""
    fitted, chosen = [each.get("columns") for each in model._inputs], model._feature_names()
    if len(chosen) >= len(fitted) or not all(entry in fitted for entry in chosen):
        return model
    narrowed = model.copy()
    for name in ("inputShapes", "inputTypes"):
        if len(values := model.getOrDefault(name) or ()) == len(fitted):
            narrowed._set(**{name: [values[fitted.index(entry)] for entry in chosen]})
    return narrowed


def _device(model: ModelState, framework: Framework) -> str:
    if (precision := model.getPrecision()) not in framework.precisions:
        raise ConfigError(f"precision {precision!r} is only for a TorchModel. Use 'bf16'.")
    if precision != "int8":
        return model.getDevice()
    if model.getDevice() == "cuda":
        raise ConfigError("precision 'int8' is for CPUs, but device is 'cuda'. Use 'fp16'.")
    return "cpu"


def _heads(model: ModelState, features: Features, step: PredictStep | None) -> Sequence[Head]:
    task, layer = model.getTask(), model.getOutputLayer()
    if (step or layer) and task not in ("raw", "auto") and not model._fields:
        warn(f"task does nothing beside {'predictStep' if step else 'outputLayer'}.")
    if step:
        if layer or model.getPrecision() == "int8":
            other = "outputLayer" if layer else "precision 'int8'"
            raise ConfigError(f"predictStep cannot be combined with {other}. Unset one.")
        _try_step(model, features, step)
        return step.heads
    if layer:  # Cutting refuses a layer that is not there.
        load_framework(model._framework).cut_at(model.getModel(), layer)
        return [Head(key=UNNAMED, shape=None, is_layer=True)]
    if model._heads:
        chosen = () if task == "auto" else task_heads(model._heads)
        return [replace(head, task=task) if head in chosen else head for head in model._heads]
    if model._fields and {f["name"] for f in model._fields} <= {c.name for c in features.columns}:
        raise ConfigError(
            "This network gave no output for its features alone, so transform cannot call it. "
            "Set predictStep or outputLayer, or for text use TextGenerator."
        )
    task = "raw" if task == "auto" else task
    return [replace(head, task=task) for head in _tried_heads(model, features)]


def _with_class_names(model: ModelState, head: Head) -> Head:
    """Give a classifier the names from its network's config, unless its label had some."""
    if head.task != "classification" or head.class_names:
        return head
    names = model._network.class_names
    suits = len(names) > 1 and (head.shape is None or head.width == len(names))
    return replace(head, class_names=names) if suits else head


def _tried_heads(model: ModelState, features: Features) -> tuple[Head, ...]:
    """Find the heads of a network that was trained elsewhere. That takes `inputShapes`."""
    if (made_up := _made_up_batch(features)) is None:
        return (Head(key=UNNAMED, shape=None),)
    framework = load_framework(model._framework)
    network = framework.as_scored(model.getModel(), model._own_code)
    with seeded(framework, 0):
        return match_inputs(framework, network, *made_up, model.getInferenceBatchSize()).heads


def _try_step(model: ModelState, features: Features, step: PredictStep) -> None:
    """Refuse a result that does not fit `outputSchema`, if a batch can be made up."""
    if features.preprocess:
        return
    shapes = {column.key: column.shape for column in features.columns if column.shape is not None}
    made_up = _made_up_batch(features)
    if len(shapes) == len(features.columns):
        made_up = features, dummy_batch(features.columns, shapes)
    if made_up is None:
        return
    framework = load_framework(model._framework)
    try:
        with seeded(framework, 0):
            step.match(framework, model.getModel(), *made_up)
    except (ConfigError, DataError) as error:
        if isinstance(error, WrongResult):  # Any other may be due to the made-up values.
            raise


def _made_up_batch(features: Features) -> tuple[Features, Arrays] | None:
    """Make up a column and its rows for each input, if `inputShapes` describes all of them."""
    if features.shapes is None or None in features.shapes:
        return None
    # One column for each input stands in for those that are joined to make it.
    columns = [
        next((column for column in entry if not column.is_integer), entry[0])
        for entry in features.entries
    ]
    if features.preprocess:
        columns = _made_up_columns(len(features.shapes))
    shapes: Shapes = {c.key: s or () for c, s in zip(columns, features.shapes, strict=True)}
    features = Features(tuple(zip(columns)), features.shapes, features.types)
    return features, dummy_batch(columns, shapes)


def _made_up_columns(count: int) -> list[Column]:
    keys = [f"preprocess()[{index}]" for index in range(count)]
    return [Column(name=key, key=key, kind="array", dtype="int64") for key in keys]

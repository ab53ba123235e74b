"""Makes the Model of a fit that has ended."""

from typing import TypeVar

from spark_dl_ml._ml import exporting
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._network.framework import PackedNetwork
from spark_dl_ml._network.heads import task_heads

M = TypeVar("M", bound=NetworkModel)


def make_model(cls: type[M], fit: Fit, network: PackedNetwork) -> M:
    estimator = fit.params
    # As in MLlib, the shared uid lets a map of the estimator's Params apply to the model.
    model = estimator._copyValues(cls()._resetUid(estimator.uid))
    inputs = fit.plan.collator.inputs
    model._packed, model._heads, model.history = network, fit.plan.heads, fit.history
    model._fields = fit.source.schema.describe(fit.features.columns)
    model._inputs = exporting.describe_inputs(inputs)
    model._label_keys, model._keeps_order = fit.label_keys, fit.features.keeps_order
    model._logged = fit.logger.for_model(fit.result.kept_epoch)
    tasks = {head.task for head in task_heads(fit.plan.heads)}
    keys = [column.key for spec in inputs for column in spec.columns]
    if keys != [each.key for each in fit.features.columns] and model.getPreprocess() is None:
        # Columns went to inputs by name. Now order is enough.
        names = [[column.name for column in spec.columns] for spec in inputs]
        model._set(featuresCols=[each if len(each) > 1 else each[0] for each in names])
    if (preprocess := fit.features.preprocess) and preprocess.encodes_table:
        encoder = preprocess.load()._for_scoring()
        model._set(preprocess=encoder, featuresCol=None, featuresCols=preprocess.names)
    shapes = [None if spec.varies else spec.shape for spec in inputs]
    return model._set(
        device=None,
        precision=None,
        task=tasks.pop() if len(tasks) == 1 else "auto",
        inputShapes=None if set(shapes) == {None} else shapes,
        inputTypes=[spec.dtype for spec in inputs],
        inferenceBatchSize=model.getInferenceBatchSize() or fit.plan.fixed_rows,
    )

"""`loss="model"`: calls a network that returns its own loss."""

import inspect
from collections.abc import Mapping

from torch import Tensor

from spark_dl_ml._core.trainer import TrainSetup
from spark_dl_ml._errors import WrongResult, outline
from spark_dl_ml._loader.collator import Batch
from spark_dl_ml._network.targets import MADE_LABELS
from spark_dl_ml._torch.forward import Forward, forward_parameters


def call(forward: Forward, batch: Batch, setup: TrainSetup) -> Tensor:
    """Call the network with a batch of tensors. Returns its mean loss."""
    inputs, labels = batch.inputs, dict(zip(setup.label_names, batch.labels, strict=True))
    by_keyword, by_place = (inputs, []) if isinstance(inputs, dict) else ({}, list(inputs))
    parameters = {each.name: each.kind for each in forward_parameters(forward.network)}
    takes_labels = MADE_LABELS in parameters or inspect.Parameter.VAR_KEYWORD in parameters.values()
    if len(labels) == 1 and takes_labels and not labels.keys() <= parameters.keys():
        labels = {MADE_LABELS: batch.labels[0]}
    elif by_place and not labels.keys() <= parameters.keys():
        by_place, labels = by_place + batch.labels, {}
    returned = forward.module(*by_place, **by_keyword, **labels)
    loss = (
        returned[0] if isinstance(returned, tuple) and not hasattr(returned, "loss") else returned
    )
    loss = loss.get("loss") if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise WrongResult(
            f"With loss 'model', the model must return its mean loss: alone, first in a tuple, or "
            f"as 'loss'. Given the labels {list(setup.label_names)}, it returned "
            f"{outline(returned)}. Set labelCol, or have preprocess make labels."
        )
    return loss

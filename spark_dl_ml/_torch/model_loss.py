"""`loss="model"`: calls a network that returns its own loss, and counts the tokens in that mean."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from spark_dl_ml._core.framework import TrainSetup
from spark_dl_ml._errors import WrongResult, outline
from spark_dl_ml._loader.collator import Batch
from spark_dl_ml._network.targets import MADE_LABELS
from spark_dl_ml._torch.forward import Forward, forward_parameters


@dataclass(frozen=True)
class Tokens:
    """Which of the labels a network's cross-entropy is the mean over."""

    ignored: int
    skipped: int
    """How many at the start of each row have no prediction: one in a causal model."""

    def count(self, labels: Any) -> Tensor:
        return ((labels[:, self.skipped :] if self.skipped else labels) != self.ignored).sum()


def call(
    forward: Forward, batch: Batch, setup: TrainSetup, tokens: Tokens | None
) -> dict[str, Any]:
    """Call the network with a batch of tensors. Returns what a `trainStep` would."""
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
    return {"loss": loss} | ({"count": tokens.count(batch.labels[0])} if tokens else {})


def find_tokens(forward: Forward, batch: Batch, setup: TrainSetup) -> Tokens | None:
    """Watch the network's cross-entropy on labels that all count. None if it has not just one."""
    if len(batch.labels) != 1:
        return None
    labels: Any = batch.labels[0]
    with _CrossEntropies() as seen:
        call(forward, replace(batch, labels=[labels * 0]), setup, None)
    if len(seen.calls) != 1:
        return None
    counted, ignored = seen.calls[0]
    candidates = (Tokens(ignored, skipped) for skipped in range(1 + (labels.ndim > 1)))
    return next((each for each in candidates if each.count(labels * 0) == counted), None)


class _CrossEntropies(TorchFunctionMode):
    """Notes for each call how many targets count, and which value does not."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[int, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss):
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            target, ignored = given["target"], given.get("ignore_index", -100)
            if not torch.is_floating_point(target):
                self.calls.append((int((target != ignored).sum()), ignored))
        return func(*args, **kwargs)

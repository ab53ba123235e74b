"""Splits a step on padded texts into micro-batches of like length, where that changes nothing."""

from contextlib import suppress
from dataclasses import replace
from inspect import isfunction

import numpy as np
import torch
from torch import nn

from spark_dl_ml._data.collator import Batch, lengths_in, like_lengths
from spark_dl_ml._data.columns import map_inputs
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.training.criterion import Criterion
from spark_dl_ml._train.trainer import TrainSetup

_MASK = "attention_mask"
_BY_TOKEN = {"input_ids", _MASK, "token_type_ids"}
_IGNORED = -100
_LIBRARIES = ("torch.", "transformers.", "peft.", "spark_dl_ml.")
# A further call of a network costs as much as so many tokens, and so many multiply-adds.
_CALL_TOKENS, _CALL_ARITHMETIC = 48, 5e8
# A GPU does this much while Python makes a call, and several times more in a narrower type.
_GPU_CALL_ARITHMETIC, _NARROW_SPEED = 4e10, 8


def tokens_per_call(network: nn.Module, gpu_precision: str | None) -> float:
    """Say how much padding costs as much as a further call. On CPUs the precision is None."""
    arithmetic = _CALL_ARITHMETIC
    if gpu_precision:
        arithmetic = _GPU_CALL_ARITHMETIC * (1 if gpu_precision == "fp32" else _NARROW_SPEED)
    layers = (each for each in network.modules() if not isinstance(each, nn.Embedding))
    weights = sum(each.numel() for layer in layers for each in layer.parameters(recurse=False))
    return _CALL_TOKENS + arithmetic / max(1, weights)


def longest_first(batch: Batch) -> Batch:
    order = np.argsort(-_lengths(batch := batch.ready()), kind="stable")
    return batch.map(lambda array: array[order])


def split(batch: Batch, tokens: float) -> list[Batch]:
    """Cut a batch whose longest rows are first, and take from each part the padding of all."""
    groups = like_lengths(_lengths(batch), tokens)
    return [_unpadded(batch.slice(each.start, each.stop, batch.total_rows)) for each in groups]


def rows_are_independent(
    network: nn.Module, criterion: Criterion, setup: TrainSetup, batch: Batch
) -> bool:
    """Whether the rows of this trial batch have the same loss each alone, without padding."""
    config, inputs = setup.config, batch.inputs
    has_texts = isinstance(inputs, dict) and _MASK in inputs and inputs.keys() <= _BY_TOKEN
    by_token = any(np.ndim(label) > 1 for label in batch.labels)
    if not has_texts or config.augment or callable(config.step) or (config.metrics and by_token):
        return False
    if any(map(_differs_in_training, network.modules())):
        return False
    with suppress(Exception), rolled_back(network.eval()), torch.no_grad():
        batch = longest_first(batch)
        rows = [_unpadded(batch.slice(row, row + 1, batch.total_rows)) for row in range(batch.rows)]
        # A head that starts at zero gives any input the same loss, which would prove nothing.
        blank = rows[-1].with_inputs(lambda own: map_inputs(lambda a: a.clip(max=1), own))
        other, whole, *alone = (
            torch.stack(criterion.evaluate(each).totals) for each in [blank, batch, *rows]
        )
        is_telling = bool(np.ptp(_lengths(batch))) and not torch.equal(other, alone[-1])
        return is_telling and torch.allclose(whole, torch.stack(alone).sum(0), rtol=2e-5)
    return False


def _differs_in_training(layer: nn.Module) -> bool:
    """Whether it may mix rows in training alone, which a trial without dropout cannot show."""
    own = (each for each in type(layer).__mro__ if not each.__module__.startswith(_LIBRARIES))
    code = (value.__code__ for each in own for value in vars(each).values() if isfunction(value))
    return hasattr(layer, "track_running_stats") or any("training" in c.co_names for c in code)


def _lengths(batch: Batch) -> np.ndarray:
    assert isinstance(batch.inputs, dict)
    return lengths_in(np.asarray(batch.inputs[_MASK]))


def _unpadded(batch: Batch) -> Batch:
    assert isinstance(batch.inputs, dict)
    shape, length = batch.inputs[_MASK].shape, _lengths(batch).max()

    def cut(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array[:, :length])

    # A label of that shape whose end is not ignored is something else, such as a target text.
    labels = [
        cut(each) if each.shape == shape and (each[:, length:] == _IGNORED).all() else each
        for each in batch.labels
    ]
    return replace(batch, inputs={k: cut(each) for k, each in batch.inputs.items()}, labels=labels)

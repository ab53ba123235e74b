"""Finds out on the driver how the user's loss treats a batch, so that its parts add up."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import WrongResult
from spark_dl_ml._torch import channels_last, gathering, process
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.training import like_lengths
from spark_dl_ml._torch.training.autograd_graph import leaves
from spark_dl_ml._torch.training.criterion import Criterion
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.user_step import StepTraits, UserStep, criterion_of
from spark_dl_ml._train.trainer import TrainSetup


def find(network: nn.Module, setup: TrainSetup, batch: Batch) -> StepTraits:
    setup = replace(setup, traits=(traits := _of_the_loss(network, setup, batch)))
    criterion = criterion_of(setup, Forward(network))
    splits = not traits.gathers and like_lengths.changes_nothing(network, criterion, setup, batch)
    may_get_a_gpu = setup.rows_are_known and setup.config.device != "cpu"
    takes = may_get_a_gpu and _takes_channels_last(network, criterion, batch)
    return replace(traits, splits_by_length=splits, takes_channels_last=takes)


def _takes_channels_last(network: nn.Module, criterion: Criterion, batch: Batch) -> bool:
    if not (layers := channels_last.convolutions(network)):
        return False
    trainable = [each for each in network.parameters() if each.requires_grad]
    with suppress(Exception), rolled_back(network), channels_last.training(layers):
        for is_training in (False, True):
            network.train(is_training)
            with gathering.running(Group(torch.device("cpu"))), torch.set_grad_enabled(is_training):
                totals = criterion.evaluate(batch.map(np.copy)).totals
        torch.autograd.grad(totals, trainable, allow_unused=True)
        return True
    return False


def _of_the_loss(network: nn.Module, setup: TrainSetup, batch: Batch) -> StepTraits:
    config, forward, traits = setup.config, Forward(network), StepTraits()
    criterion = criterion_of(setup, forward)
    if criterion.is_builtin:
        return traits
    with rolled_back(network.eval()), gathering.running(Group(forward.device)) as step:
        tensors = forward.tensors(batch).map(torch.clone)
        with torch.no_grad():
            criterion.evaluate(tensors)
            if isinstance(criterion, UserStep):
                seen = criterion.call(tensors, watch=True)
                traits = StepTraits(
                    is_by_row=bool(seen.loss.ndim), is_cross_entropy=bool(seen.cross_entropy)
                )
        if isinstance(criterion, UserStep) and batch.weight is not None:
            traits = _weighing(criterion, tensors, traits)
    with rolled_back(network), gathering.running(step.group) as training, suppress(Exception):
        network.train()
        with torch.no_grad():
            criterion.evaluate(tensors)
    gathers = bool(step.gathered or training.gathered)
    if gathers and config.accumulation_steps > 1:
        raise WrongResult(
            "The loss calls gather, but with accumulationSteps it would see only a part of each "
            "batch. Set that to 1, and use activationCheckpointing to save memory."
        )
    return replace(traits, gathers=gathers)


def _weighing(criterion: UserStep, batch: Batch, traits: StepTraits) -> StepTraits:
    """See whether the loss depends on the weights, and whether doubling all of them changes it."""

    def loss_with(value: float) -> tuple[Tensor, Tensor]:
        weight: Any = torch.full_like(torch.as_tensor(batch.weight), value, requires_grad=True)
        with process.seeded(0):
            return criterion.call(replace(batch, weight=weight)).loss, weight

    (loss, weight), (doubled, _) = loss_with(1), loss_with(2)
    applies = weight in leaves([loss]) or not torch.allclose(loss, doubled, equal_nan=True)
    if not applies and not loss.ndim:
        raise WrongResult(
            f"{criterion.name} returns one number for the batch, and leaves out the rows' weights, "
            "so weightCol or classWeight would do nothing. Write a trainStep that returns a loss "
            "for each row, or that uses the weight, which is last in its batch."
        )
    is_normalized = applies and torch.allclose(loss, doubled, rtol=0.01)
    return replace(traits, applies_weight=applies, divides_by_weight=is_normalized)

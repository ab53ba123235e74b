"""Runs a sample batch through the loss, metrics and optimizer, and finds what will not train."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError, WrongResult
from spark_dl_ml._network import ignored
from spark_dl_ml._torch import channels_last, gathering, packing, process
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.forward import Forward, by_key, widened
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.scoring import lightning_hooks
from spark_dl_ml._torch.training import like_lengths, strategies
from spark_dl_ml._torch.training.augmenting import augment
from spark_dl_ml._torch.training.buffers import allowing_single_row
from spark_dl_ml._torch.training.criterion import Criterion, LabelLosses
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.inspection import leaves, only_the_graph
from spark_dl_ml._torch.training.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.training.losses import lend
from spark_dl_ml._torch.training.optimizers import shadowed_params
from spark_dl_ml._torch.training.strategies import activation_checkpointing, fsdp, pipeline_trial
from spark_dl_ml._torch.training.user_step import StepTraits, UserStep, criterion_of
from spark_dl_ml._train.augmenting import try_augment
from spark_dl_ml._train.framework import DryRunReport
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


_HOOKS = [name for name in vars(Callback) if name.startswith("on")]
_LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", "spark_dl_ml")
_LIGHTNING_TRAINING = ("training_step", "validation_step", "configure_optimizers")


def dry_run(network: nn.Module, setup: TrainSetup, batch: Batch) -> DryRunReport:
    if hooks := lightning_hooks.batch_hooks(network):
        raise WrongResult(
            f"{type(network).__name__} defines {', '.join(hooks)}, which transform calls and this "
            "fit would not. Use LightningEstimator."
        )
    # A loss or a metric may hold tensors on the driver's GPU, or state that a call changes.
    setup = packing.copy_on_cpu(setup, "A Param")
    take_back = lend(network, setup.config)
    try:
        return _dry_run(network, setup, batch)
    finally:
        take_back()


def _dry_run(network: nn.Module, setup: TrainSetup, batch: Batch) -> DryRunReport:
    config = setup.config
    setup = replace(setup, traits=find(network, setup, batch))
    tracker = TorchLossTracker(setup, Forward(network), Group(torch.device("cpu")))
    if setup.rows_are_known:
        tracker.check_room()
    with rolled_back(network.eval()), torch.no_grad():
        result, masses = tracker.criterion.evaluate(batch), tracker.criterion.masses(batch)
        tracker.record(batch, [result], tracker.told_mass([result]) if masses is None else masses)
    directions = tracker.directions
    if config.augment:
        try_augment(partial(augment, config.augment, Forward(network)), batch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Five rows give metrics much to complain about.
        tracker.finish()
    found = shadowed_params(config, network, config.steps(setup.rows))
    strategies.choose(config.parallelism).check(network, config)
    if config.parallelism.strategy == "pipeline":
        cuts = pipeline_trial.cut(
            network, partial(_results, tracker.criterion, batch), config.workers
        )
        setup = replace(setup, traits=replace(setup.traits, cuts=cuts))
    if config.parallelism.strategy == "fsdp":
        uncalled = fsdp.uncalled(network, partial(_results, tracker.criterion, setup.example))
        setup = replace(setup, traits=replace(setup.traits, uncalled=uncalled))
    if config.parallelism.activation_checkpointing:
        activation_checkpointing.plan(network)
    if not callable(config.step):  # A step may call them.
        found += ignored.unused_method_warnings(network, unused_methods(network), trains=True)
    for callback in config.callbacks:
        found += ignored.unused_hook_warnings(
            callback, ignored.own_methods(callback, _LIBRARIES), _HOOKS
        )
    if isinstance(tracker.criterion, LabelLosses):
        found += _untrained(network, tracker.criterion, batch)
    else:
        _check_step_trains(network, tracker.criterion, batch)
    return DryRunReport(directions, found, setup.traits)


def unused_methods(network: nn.Module) -> list[str]:
    names = [*_LIGHTNING_TRAINING]
    names += [] if lightning_hooks.package_of(network) else ["predict_step"]
    return [name for name in ignored.own_methods(network, _LIBRARIES) if name in names]


def _results(criterion: Criterion, batch: Batch) -> list[Tensor]:
    with gathering.running(Group(torch.device("cpu"))):
        result = criterion.evaluate(batch.map(copy.deepcopy))
    return [*result.totals, *result.outputs, *(mean for mean, _ in result.figures.values())]


def _untrained(network: nn.Module, losses: LabelLosses, batch: Batch) -> list[str]:
    """Refuse what would get no gradient, by the autograd graph of a call in training mode.

    Returns a warning for each output that has none, but that `transform` will not give either.
    """
    returned = None
    with rolled_back(network.eval()), torch.no_grad():
        scored = Forward(network)(batch.map(copy.deepcopy).inputs).keys()
    # In training a network may need the other ranks, or a callback's help.
    with rolled_back(network), only_the_graph():
        with suppress(Exception):
            returned = Forward(network.train()).unnamed(batch.inputs)
        if returned is None:
            return []
        try:
            totals = losses.compare(widened(by_key(returned)), batch).totals
        except ConfigError:
            raise
        except Exception:
            return []
    names = {parameter: name for name, parameter in network.named_parameters()}
    trained, found = leaves(totals), []
    if not trained & names.keys():
        raise WrongResult(
            "The loss has no gradient for any weight, so nothing would train. Do not detach or "
            "round the output. If the model recomputes activations, pass use_reentrant=False."
        )
    _refuse_foreign(trained, network)
    for key, output in _entries(returned).items():
        spare = leaves(output) - trained
        is_a_loss = isinstance(output, Tensor) and output.requires_grad and not output.ndim
        weights = [name for each, name in names.items() if each in spare]
        if is_a_loss or (weights and key in scored):
            raise ignored.untrained_output(key, weights)
        if weights:
            found.append(
                f"The model's output {key!r} reaches no loss and no column, so "
                f"{', '.join(weights[:4])} only cost time."
            )
    return found


def _check_step_trains(network: nn.Module, criterion: Criterion, batch: Batch) -> None:
    with rolled_back(network), torch.enable_grad():
        network.train()
        with allowing_single_row(network):
            (total,) = criterion.evaluate(batch).totals
        trained = leaves([total])
        own = [each for each in network.parameters() if each in trained]
        if not own:
            raise WrongResult(
                "The step's loss has no gradient for any of the model's weights. Compute it from "
                "the model that the step is given, and do not detach it. If it recomputes "
                "activations, pass use_reentrant=False."
            )
        try:  # A loss may object to a label's type only in its backward pass.
            torch.autograd.grad(total, own[-1])
        except RuntimeError as error:
            if "dtype" in str(error):
                raise
    _refuse_foreign(trained, network)


def _refuse_foreign(trained: set[Tensor], network: nn.Module) -> None:
    foreign = sum(isinstance(each, nn.Parameter) for each in trained - set(network.parameters()))
    if foreign:
        raise WrongResult(
            f"The loss depends on {foreign} parameter(s) that are neither the model's nor a loss "
            "module's, and would not train: layers in a plain list or a closure, or those of your "
            "instance, of which fit trains a copy. Make them part of the model, or freeze them."
        )


def _entries(returned: Any) -> dict[str, Any]:
    if hasattr(returned, "_asdict"):
        return returned._asdict()
    if isinstance(returned, Mapping):
        return {str(key): each for key, each in returned.items()}
    listed = returned if isinstance(returned, tuple | list) else [returned]
    return {str(place): each for place, each in enumerate(listed)}

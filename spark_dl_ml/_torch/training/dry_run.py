"""Tries a step on the driver, to refuse what will not train and learn how ranks may run it."""

import copy
import warnings
from collections.abc import Iterator, Mapping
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
from spark_dl_ml._torch import channels_last, gathering, packing
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.forward import Forward, by_key, widened
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.scoring import lightning_hooks
from spark_dl_ml._torch.training import like_lengths, strategies
from spark_dl_ml._torch.training.buffers import allowing_single_row
from spark_dl_ml._torch.training.criterion import Criterion, LabelLosses, attach_loss_parameters
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.inspection import leaves, only_the_graph
from spark_dl_ml._torch.training.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.training.optimizers import shadowed_params
from spark_dl_ml._torch.training.strategies import activation_checkpointing
from spark_dl_ml._torch.training.trainer import augment
from spark_dl_ml._torch.training.user_step import StepTraits, UserStep
from spark_dl_ml._train.augmenting import try_augment
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import DryRunReport
from spark_dl_ml._train.trainer import TrainSetup

_ALONE = Group(torch.device("cpu"))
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
    detach_losses = attach_loss_parameters(network, setup.config)
    try:
        with gathering.running(_ALONE) as running:
            return _try_step(network, setup, batch, running)
    finally:
        detach_losses()


def _try_step(
    network: nn.Module, setup: TrainSetup, batch: Batch, running: gathering.RunningStep
) -> DryRunReport:
    config, forward, traits = setup.config, Forward(network), StepTraits()
    if config.step is not None:
        with rolled_back(network.eval()):
            traits = UserStep(setup, forward).find_traits(forward.tensors(batch).map(torch.clone))
    tracker = TorchLossTracker(replace(setup, traits=traits), forward, _ALONE)
    criterion = tracker.criterion
    if setup.rows_are_known:
        tracker.check_room()
    with rolled_back(network.eval()), torch.no_grad():
        tracker.record(batch, [criterion.evaluate(batch)], criterion.masses(batch))
    directions = tracker.directions
    if config.augment:
        try_augment(partial(augment, config.augment, forward), batch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Five rows give metrics much to complain about.
        tracker.finish()
    found = shadowed_params(config, network, config.steps(setup.rows))

    strategy = strategies.choose(config.parallelism)
    strategy.check(network, config)
    plan = strategy.plan(network, setup, partial(_losses_and_outputs, criterion), batch)
    if config.parallelism.activation_checkpointing:
        activation_checkpointing.plan(network)

    found += _unused_methods(network, config)
    if isinstance(criterion, LabelLosses):
        found += _check_losses_train(network, criterion, batch)
    else:
        _check_step_trains(network, criterion, batch)

    # By now the loss has run in both modes.
    calls_gather = bool(running.gathered) and not criterion.is_builtin
    if calls_gather and config.accumulation_steps > 1:
        raise WrongResult(
            "The loss calls gather, but with accumulationSteps it would see only a part of each "
            "batch. Set that to 1, and use activationCheckpointing to save memory."
        )
    splits = not calls_gather and like_lengths.rows_are_independent(
        network, criterion, setup, batch
    )
    may_get_a_gpu = setup.rows_are_known and config.device != "cpu"
    traits = replace(
        traits,
        calls_gather=calls_gather,
        splits_by_length=splits,
        takes_channels_last=may_get_a_gpu and _takes_channels_last(network, criterion, batch),
        strategy_plan=plan,
    )
    return DryRunReport(directions, found, traits)


def _takes_channels_last(network: nn.Module, criterion: Criterion, batch: Batch) -> bool:
    if not (layers := channels_last.convolutions(network)):
        return False
    trainable = [each for each in network.parameters() if each.requires_grad]
    with suppress(Exception), rolled_back(network), channels_last.training(layers):
        for is_training in (False, True):
            network.train(is_training)
            with torch.set_grad_enabled(is_training):
                totals = criterion.evaluate(batch.map(np.copy)).totals
        torch.autograd.grad(totals, trainable, allow_unused=True)
        return True
    return False


def _unused_methods(network: nn.Module, config: TrainConfig) -> Iterator[str]:
    """Warn of the network's and the callbacks' methods that this fit will never call."""
    if not callable(config.step):  # A step may call them.
        known = [*_LIGHTNING_TRAINING]
        known += [] if lightning_hooks.package_of(network) else ["predict_step"]
        unused = [name for name in ignored.own_methods(network, _LIBRARIES) if name in known]
        yield from ignored.unused_method_warnings(network, unused, trains=True)
    for callback in config.callbacks:
        methods = ignored.own_methods(callback, _LIBRARIES)
        yield from ignored.unused_hook_warnings(callback, methods, _HOOKS)


def _losses_and_outputs(criterion: Criterion, batch: Batch) -> list[Tensor]:
    result = criterion.evaluate(batch.map(copy.deepcopy))
    return [*result.totals, *result.outputs, *(mean for mean, _ in result.figures.values())]


def _check_losses_train(network: nn.Module, losses: LabelLosses, batch: Batch) -> list[str]:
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
    _check_gradients(trained, network)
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
        _check_gradients(trained := leaves([total]), network)
        own = [each for each in network.parameters() if each in trained]
        try:  # A loss may object to a label's type only in its backward pass.
            torch.autograd.grad(total, own[-1])
        except RuntimeError as error:
            if "dtype" in str(error):
                raise


def _check_gradients(trained: set[Tensor], network: nn.Module) -> None:
    """Refuse a loss whose gradient reaches none of the network's weights, or reaches others too."""
    if not trained & (own := set(network.parameters())):
        raise WrongResult(
            "The loss has no gradient for any weight, so nothing would train. Do not detach or "
            "round the output. In trainStep, use the model that the step is given. If the model "
            "recomputes activations, pass use_reentrant=False."
        )
    if foreign := sum(isinstance(each, nn.Parameter) for each in trained - own):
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

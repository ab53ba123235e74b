"""Runs a sample batch through the loss, metrics and optimizer, and finds what will not train."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._core.framework import DryRunReport, TrainSetup
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._loader.collator import Batch
from spark_dl_ml._network import ignored
from spark_dl_ml._torch import internals, packing, strategies
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.forward import Forward, by_key
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.optimizers import shadowed_params
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.strategies import activation_checkpointing

_HOOKS = [name for name in vars(Callback) if name.startswith("on")]
_LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", "spark_dl_ml")
_LIGHTNING_TRAINING = ("training_step", "validation_step", "configure_optimizers")


def dry_run(network: nn.Module, setup: TrainSetup, batch: Batch) -> DryRunReport:
    # A loss or a metric may hold tensors on the driver's GPU, or state that a call changes.
    setup = packing.copy_on_cpu(setup, "A Param")
    config = setup.config
    tracker = TorchLossTracker(setup, Forward(network), Group(torch.device("cpu")))
    if setup.rows_are_known:
        tracker.check_room()
    with rolled_back(network.eval()), torch.no_grad():
        tracker.record(batch, [tracker.evaluate(batch)], tracker.masses(batch))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Five rows give metrics much to complain about.
        tracker.finish()
    found = shadowed_params(config, network, config.steps(setup.rows))
    strategies.choose(config.parallelism).check(network, config)
    if config.parallelism.activation_checkpointing:
        activation_checkpointing.plan(network)
    found += ignored.of_methods(network, unused_methods(network, trains=True), trains=True)
    for callback in config.callbacks:
        found += ignored.of_hooks(callback, ignored.own_methods(callback, _LIBRARIES), _HOOKS)
    return DryRunReport(tracker.directions, found + _untrained(network, tracker, batch))


def unused_methods(network: nn.Module, trains: bool) -> list[str]:
    names = (*_LIGHTNING_TRAINING, "predict_step") if trains else ("predict_step",)
    return [name for name in ignored.own_methods(network, _LIBRARIES) if name in names]


def _untrained(network: nn.Module, tracker: TorchLossTracker, batch: Batch) -> list[str]:
    """Warn of what gets no gradient, by the autograd graph of a call in training mode."""
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    returned = None
    # In training a network may need the other ranks, or a callback's help.
    with rolled_back(network), torch.enable_grad(), forgetting:
        with suppress(Exception):
            returned = Forward(network.train()).unnamed(batch.inputs)
        if returned is None:
            return []
        try:
            totals = tracker.compare(by_key(returned), batch).totals
        except ConfigError:
            raise
        except Exception:
            return []
    names = {parameter: name for name, parameter in network.named_parameters()}
    trained, found = _leaves(totals), []
    if not trained & names.keys():
        return ["On a trial batch the loss has no gradient for any weight, so nothing may train."]
    for key, output in _entries(returned).items():
        spare = _leaves(output) - trained
        is_a_loss = isinstance(output, Tensor) and output.requires_grad and not output.ndim
        if (weights := [name for each, name in names.items() if each in spare]) or is_a_loss:
            found.append(ignored.of_output(key, weights))
    if foreign := sum(isinstance(each, nn.Parameter) for each in trained - names.keys()):
        found.append(
            f"The loss depends on {foreign} parameter(s) that are not among model.parameters(), "
            "and will not train: a loss module's own, layers in a plain list, or those of your "
            "instance, of which fit trains a copy. Make them part of the model, or freeze them."
        )
    return found


def _entries(returned: Any) -> dict[str, Any]:
    if hasattr(returned, "_asdict"):
        return returned._asdict()
    if isinstance(returned, Mapping):
        return {str(key): each for key, each in returned.items()}
    listed = returned if isinstance(returned, tuple | list) else [returned]
    return {str(place): each for place, each in enumerate(listed)}


def _leaves(nest: Any) -> set[Tensor]:
    """Find the tensors that a backward pass from those in `nest` would give a gradient."""
    waiting = [each.grad_fn for each in internals.tree_leaves(nest) if isinstance(each, Tensor)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in getattr(node, "next_functions", ())]
    return {node.variable for node in seen if hasattr(node, "variable")}

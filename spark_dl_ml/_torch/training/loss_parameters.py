"""Lends a loss module's parameters to the network, to be summed, updated and saved as its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from spark_dl_ml._errors import ConfigError, WrongResult
from spark_dl_ml._torch import half_precision
from spark_dl_ml._torch.captured import is_captured
from spark_dl_ml._train.config import TrainConfig


def named(losses: Sequence[Any]) -> dict[str, nn.Parameter]:
    """Return those that train, under the names that they have on the network."""
    pairs = _modules(losses).named_parameters()
    return {f"loss_{name}".replace(".", "_"): each for name, each in pairs if each.requires_grad}


def check_apart(losses: Sequence[Any], model: Any) -> None:
    if isinstance(model, nn.Module) and {*named(losses).values()} & {*model.parameters()}:
        raise ConfigError(
            "The loss holds parameters of model, but fit trains a copy of that. Use trainStep, "
            "which is given the copy."
        )


def lend(network: nn.Module, config: TrainConfig) -> Callable[[], None]:
    """Put them on the network, and return the function that takes them off."""
    half_precision.widen(_modules(config.losses))
    parameters = named(config.losses)
    if parameters and (config.parallelism.splits_weights or is_captured(network)):
        raise WrongResult(
            "A loss module's parameters cannot be trained with a network that is split among "
            "workers, scripted or exported. Freeze them, or make them part of the model."
        )
    for name, parameter in parameters.items():  # As a layer, a Sequential would call the loss.
        network.register_parameter(name, parameter)

    def take_back() -> None:
        for name in parameters:
            delattr(network, name)

    return take_back


def _modules(losses: Sequence[Any]) -> nn.Module:
    return nn.ModuleList(each for each in losses if isinstance(each, nn.Module))

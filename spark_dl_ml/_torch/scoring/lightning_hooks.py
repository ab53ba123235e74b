"""Scores with a LightningModule as `Trainer.predict` does: through its hooks and `predict_step`."""

import inspect
import warnings
from collections.abc import Mapping
from functools import partial, update_wrapper
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._data.collator import as_given_to_a_step
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._log import muted_logging
from spark_dl_ml._network.framework import OwnCode
from spark_dl_ml._network.ignored import own_methods
from spark_dl_ml._torch import packing

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.")
_OF_A_BATCH = {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"}
_AT_THE_START = ("on_predict_start", "on_predict_epoch_start")
# A fit's batch ends in labels and a weight, which hooks and steps often unpack. So they are offered
# that many stand-ins first, and the features alone last: a tensor can be unpacked by mistake.
_LABEL_COUNTS = (1, 2, 3, 0)
_OF_ANOTHER_FORM = (AttributeError, LookupError, TypeError, ValueError)


def package_of(module: object) -> Any:
    """Import the Lightning that a module is written for, if any. Its two names do not mix."""
    bases = {f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__}
    names = (each for each in _PACKAGES if f"{each}.core.module.LightningModule" in bases)
    return next(map(import_module, names), None)


def batch_hooks(module: nn.Module) -> list[str]:
    """Name a LightningModule's own hooks that change a batch."""
    return sorted(_own_methods(module) & _OF_A_BATCH)


def as_scored(network: nn.Module, own_code: OwnCode) -> nn.Module:
    own = set() if own_code == "none" else _own_methods(network)
    has_step = "predict_step" in own and (own_code == "all" or "forward" not in own)
    if own.intersection(_AT_THE_START):
        device: Any = network.device
        network = packing.duplicate(network).to(device)  # They may swap or merge its weights.
        packing.move_loose_tensors(network, device)
    elif not has_step and not own & _OF_A_BATCH:
        return network
    return _Predicting(network, has_step)


def _own_methods(module: nn.Module) -> set[str]:
    return set(own_methods(module, LIBRARIES)) if package_of(module) else set()


class _Predicting(nn.Module):
    def __init__(self, module: Any, has_step: bool) -> None:
        super().__init__()
        self.module, self._has_step = module, has_step
        self._labels: int | None = None  # How many stand-ins its batch has, once that is known.
        vars(self)["forward"] = update_wrapper(partial(self._predict), module.forward, updated=())
        with warnings.catch_warnings(), muted_logging():
            warnings.simplefilter("ignore")
            # Hooks ask it what is going on. It runs nothing.
            module.trainer = package_of(module).Trainer(
                accelerator="cpu", devices=1, barebones=True
            )
        module.trainer.predicting = True
        for name in _AT_THE_START:
            getattr(module, name)()

    def _predict(self, *inputs: Tensor, **named: Tensor) -> Any:
        if self._labels is not None:
            return self._call(inputs, named, self._labels)
        errors = []
        for labels in (0, *_LABEL_COUNTS[:-1]) if named else _LABEL_COUNTS:
            try:
                outputs = self._call(inputs, named, labels)
            except _OF_ANOTHER_FORM as error:
                errors.append(error)
            else:
                self._labels = labels
                return outputs
        raise ConfigError(
            f"The hooks or predict_step of {type(self.module).__name__} take no batch without real "
            f"labels. Change them, or set predictStep. {summarize(errors[0])}"
        ) from errors[0]

    def _call(self, inputs: tuple[Tensor, ...], named: dict[str, Tensor], labels: int) -> Any:
        module = self.module
        values = [each.clone() for each in inputs or named.values()]  # A hook may work in place.
        device = values[0].device
        values += [torch.zeros(values[0].shape[0], dtype=torch.int64, device=device)] * labels
        batch = as_given_to_a_step(values, list(named) if named and not labels else None)
        batch = module.on_before_batch_transfer(batch, 0)
        batch = module.on_after_batch_transfer(module.transfer_batch_to_device(batch, device, 0), 0)
        if labels and isinstance(batch, tuple | list):  # No output may come from a stand-in.
            batch = (*batch[:-labels], *[None] * labels)
        if self._has_step:
            takes_index = len(inspect.signature(module.predict_step).parameters) > 1
            return module.predict_step(batch, 0) if takes_index else module.predict_step(batch)
        if isinstance(batch, Mapping):
            return module(**batch)
        values = list(batch[: len(batch) - labels]) if isinstance(batch, tuple | list) else [batch]
        return module(**dict(zip(named, values, strict=True))) if named else module(*values)

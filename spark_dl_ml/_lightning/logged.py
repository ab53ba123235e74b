"""Collects what a module logs, over all ranks' rows, for `history` and for callbacks."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch

from spark_dl_ml._errors import TrainingError
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.means import Means


class Logged:
    """Stands in for `self.log`. A value that differed by rank could steer the ranks apart."""

    def __init__(self, module: Any, group: Group) -> None:
        self._module, self._group, self._log = module, group, module.log
        self._signature = inspect.signature(module.log)
        self._by_epoch: dict[str, None] = {}  # The names that Lightning itself reduces.
        self._synced: dict[str, None] = {}
        self.means = Means(group)
        self.rows = 0
        """This rank's rows in the running step. 0 between steps."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        vars(self._module)["log"] = self
        try:
            yield
        finally:
            del vars(self._module)["log"]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        given, trainer = self._signature.bind(*args, **kwargs).arguments, self._module.trainer
        name, value = given["name"], given["value"]
        is_number = isinstance(value, torch.Tensor | Real)
        by_step_only = self.rows and trainer.training and not given.get("on_epoch")
        is_shared = is_number and self._group.world > 1 and not given.get("rank_zero_only")
        if is_shared and (not by_step_only or self._is_monitored(name)):
            given["sync_dist"], self._synced[name] = True, None
        if self.rows:  # Lightning averages the ranks' sizes as whole numbers.
            given["batch_size"] = (given.get("batch_size") or self.rows) * self._group.world
        self._log(**given)
        if trainer.sanity_checking:
            return
        if by_step_only:
            self.means.add(name, value if is_number else internals.last_value(value), self.rows)
        else:
            self._by_epoch[name] = None

    def check_names(self) -> None:
        """Call it before Lightning reduces an epoch's values, which it matches by their order."""
        if len(orders := set(self._group.gather(tuple(self._synced)))) > 1:
            raise TrainingError(
                f"The workers have logged different names, or in another order: {sorted(orders)}. "
                "Log each in every step, or only with on_epoch=False."
            )

    def _is_monitored(self, name: str) -> bool:
        trainer = self._module.trainer
        watchers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
        return any(getattr(each, "monitor", None) == name for each in watchers)

    def finish(self) -> dict[str, float]:
        """Return the epoch's figures, which are the same on all ranks, and start anew."""
        reduced, names = self._module.trainer.callback_metrics, self._by_epoch
        own = {name: float(reduced[name]) for name in names if name in reduced}
        self._by_epoch = {}
        return self.means.finish() | self._group.gather(own)[0]

"""The learning rate over a fit: a warm-up, and then `lrScheduler`."""

import warnings
from typing import Any

from torch import optim
from torch.optim import lr_scheduler

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._network.builder import check_keywords


class Schedule:
    def __init__(self, config: TrainConfig, optimizer: optim.Optimizer, steps: int) -> None:
        self._config, self._optimizer, self._warmup = config, optimizer, config.warmup_steps(steps)
        self._scheduler = _make_scheduler(config, optimizer, max(1, steps - self._warmup))
        self._on_plateau = isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau)
        self._full_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._steps = 0
        if self._warmup:
            self._warm_up()

    @property
    def rate(self) -> float:
        """The first group's learning rate, without its factor."""
        group = self._optimizer.param_groups[0]
        return float(group["lr"]) / (group.get("rate_factor") or 1)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps <= self._warmup:
            self._warm_up()
        elif self._scheduler is not None and not self._on_plateau:
            self._scheduler.step()

    def after_epoch(self, loss: float) -> None:
        if self._on_plateau and self._steps >= self._warmup:
            self._scheduler.step(loss)

    def save(self) -> Any:
        return self._scheduler.state_dict() if hasattr(self._scheduler, "state_dict") else None

    def restore(self, first: dict[str, Any], steps: int) -> None:
        """Go on from rank 0's part of a checkpoint, which was written after so many steps."""
        # One of our own schedules is laid out anew if `epochs` has been raised.
        stretched = first["epochs"] != self._config.epochs
        anew = stretched and self._config.scheduler in ("cosine", "linear", "one_cycle")
        if anew or (self._scheduler is not None and first["scheduler"] is None):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The optimizer has not been stepped.
                for _ in range(steps):
                    self.after_step()
        elif self._scheduler is not None:
            self._scheduler.load_state_dict(first["scheduler"])
        self._steps = steps
        if not anew:
            for group, settings in zip(self._optimizer.param_groups, first["groups"], strict=True):
                group.update(settings)

    def _warm_up(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=False):
            group["lr"] = rate * self._steps / self._warmup


def _make_scheduler(config: TrainConfig, optimizer: optim.Optimizer, steps: int) -> Any:
    if config.scheduler is None:
        return None
    make: Any = config.scheduler
    settings: dict[str, Any] = {}
    if make == "cosine":
        make, settings = lr_scheduler.CosineAnnealingLR, {"T_max": steps}
    elif make == "linear":
        make = lr_scheduler.LinearLR
        settings = {"start_factor": 1.0, "end_factor": 0.0, "total_iters": steps}
    elif make == "one_cycle":
        make = lr_scheduler.OneCycleLR
        settings = {
            "max_lr": [group["lr"] for group in optimizer.param_groups],
            "total_steps": steps,
            "cycle_momentum": "betas" in optimizer.defaults
            or bool(optimizer.defaults.get("momentum")),
        }
    elif make == "plateau":
        make = lr_scheduler.ReduceLROnPlateau
    check_keywords("lrSchedulerParams", config.scheduler_params, make)
    try:
        scheduler = make(optimizer, **(settings | config.scheduler_arguments(make, steps)))
    except Exception as error:
        raise ConfigError(f"Cannot make the lrScheduler. {summarize(error)}") from error
    if not hasattr(scheduler, "step"):
        raise ConfigError(f"lrScheduler must return a torch scheduler, but returned {scheduler!r}.")
    return scheduler

"""Horovod's way with a LightningModule's optimizers and gradients, as a callback."""

from collections.abc import Iterable
from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from spark_dl_ml._torch.lightning.assembly import package_of
from spark_dl_ml.horovod._params import ONLY_KEEPS_THE_BEST

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def conventions(module: Any, workers: int, halves_gradients: bool) -> Any:
    class Conventions(package_of(module).Callback):  # type: ignore[misc]
        def on_fit_start(self, trainer: Any, _: Any) -> None:
            """Multiply the learning rates. A checkpoint's own replace them afterwards."""
            for group in (group for each in trainer.optimizers for group in each.param_groups):
                group.update({name: group[name] * workers for name in _RATES if name in group})
            for config in trainer.lr_scheduler_configs:
                if hasattr(config.scheduler, "base_lrs"):
                    config.scheduler.base_lrs = [workers * lr for lr in config.scheduler.base_lrs]
            if halves_gradients and trainer.world_size > 1:
                trainer.model.register_comm_hook(None, fp16_compress_hook)

    return Conventions()


def keeping_the_best(module: Any, callbacks: Iterable[Any]) -> dict[str, Any]:
    """Make the config's fields with which a fit returns the first ModelCheckpoint's best epoch."""
    kind = package_of(module).callbacks.ModelCheckpoint
    first = next((each for each in callbacks if isinstance(each, kind)), None)
    if first is None or first.monitor in (None, "step", "epoch"):  # These keep the latest.
        return {}
    return {
        "patience": ONLY_KEEPS_THE_BEST,
        "monitor": first.monitor,
        "greater_is_better": first.mode == "max",
    }

"""Horovod's way with a LightningModule's optimizers and gradients, as a callback."""

from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from spark_dl_ml._lightning.assembly import package_of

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

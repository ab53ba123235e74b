"""Makes Lightning's `Trainer` for one rank, on the device and the process group that it has."""

from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any

from torch import Tensor

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch.forward import chosen_precision
from spark_dl_ml._torch.scoring import lightning_hooks
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._train.config import TrainConfig

SET_BY_PARAMS = {
    **dict.fromkeys(
        ("accelerator", "devices", "num_nodes", "strategy"), "Set numWorkers and device."
    ),
    **dict.fromkeys(
        ("max_epochs", "min_epochs", "min_steps", "fast_dev_run", "overfit_batches"),
        "Set epochs and stepsPerEpoch.",
    ),
    **{name: f"Set the Param {name}." for name in ("precision", "callbacks")},
    "use_distributed_sampler": "The rows are dealt out already.",
}
"""The Trainer's arguments that `trainerParams` cannot have, with what to do instead."""

_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


def package_of(module: Any) -> Any:
    if package := lightning_hooks.package_of(module):
        return package
    raise ConfigError(
        f"model must be a LightningModule, but is a {type(module).__name__}. Use TorchEstimator."
    )


def make_trainer(
    package: Any,
    group: Group,
    config: TrainConfig,
    callbacks: list[Any],
    weigh: Callable[[Tensor], Tensor],
    **overrides: Any,
) -> Any:
    """`weigh` gets each loss before its backward pass, and returns the one to use."""
    if config.precision == "fp16" and not group.on_gpu:
        raise ConfigError("Lightning has no precision 'fp16' on CPUs. Use 'bf16'.")
    return package.Trainer(
        **_QUIET | {"num_sanity_val_steps": 0} | config.trainer_params | overrides,
        accelerator=group.device.type,
        devices=1,
        num_nodes=group.world,
        strategy=_strategy(package, group, weigh),
        precision=_PRECISIONS.get(chosen_precision(config.precision, group.device), "32-true"),
        max_epochs=config.epochs,
        use_distributed_sampler=False,
        callbacks=callbacks,
    )


def _strategy(package: Any, group: Group, weigh: Callable[[Tensor], Tensor]) -> Any:
    strategies = package.strategies
    base: Any = strategies.DDPStrategy if group.world > 1 else strategies.SingleDeviceStrategy

    class Weighing(base):
        def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return super().backward(weigh(closure_loss), *args, **kwargs)

    if group.world == 1:
        return Weighing(group.device)

    class Connected(import_module(f"{package.__name__}.plugins.environments").LightningEnvironment):  # type: ignore[misc]
        """Tells Lightning that the ranks run already, each as a node of its own."""

        creates_processes_externally = True

        def local_rank(self) -> int:
            return 0

        def node_rank(self) -> int:
            return group.rank

    return Weighing(
        cluster_environment=Connected(),
        timeout=timedelta(seconds=group.timeout),
        find_unused_parameters=True,
    )

"""The ways to spread training over ranks: a module for each, on torch's own implementation."""

from importlib import import_module

from spark_dl_ml._torch.strategies.replicated import Replicated
from spark_dl_ml._train.config import Parallelism


def choose(parallelism: Parallelism) -> type[Replicated]:
    """Import the chosen strategy alone, since that takes seconds."""
    name = parallelism.strategy
    if parallelism.tensor_plan:
        name = "tensor_fsdp" if name == "fsdp" else "tensor"
    return Replicated if name == "ddp" else import_module(f"{__name__}.{name}").STRATEGY

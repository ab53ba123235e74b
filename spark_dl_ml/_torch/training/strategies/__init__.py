"""The ways to spread training over ranks, with a module for each."""

from importlib import import_module

from spark_dl_ml._torch.training.strategies.ddp import Replicated
from spark_dl_ml._train.config import Parallelism

_CLASSES = {"ddp": "Replicated", "zero1": "Zero1", "fsdp": "Fsdp", "pipeline": "Pipelined"}


def choose(parallelism: Parallelism) -> type[Replicated]:
    """Import only the chosen strategy, since torch's modules for each take seconds."""
    module, name = parallelism.strategy, _CLASSES[parallelism.strategy]
    if parallelism.tensor_plan:
        module, name = "tensor", "TensorFsdp" if module == "fsdp" else "TensorParallel"
    return getattr(import_module(f"{__name__}.{module}"), name)

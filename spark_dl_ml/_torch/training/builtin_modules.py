"""Recognizes networks that run none of the user's Python, which a CUDA graph would not replay."""

from torch import nn

from spark_dl_ml._torch import internals

_BUILTIN_MODULES = ("torch.nn.modules.", "spark_dl_ml.models")


def is_builtin(network: nn.Module) -> bool:
    return not internals.has_hooks(network) and all(map(_is_plain, network.modules()))


def _is_plain(module: nn.Module) -> bool:
    if not type(module).__module__.startswith(_BUILTIN_MODULES) or _reads_the_device(module):
        return False
    functions = filter(callable, vars(module).values())
    return all(str(getattr(each, "__module__", "")).startswith("torch.") for each in functions)


def _reads_the_device(module: nn.Module) -> bool:
    """Whether Python needs a value from it, as for the size of a result."""
    if isinstance(module, nn.Embedding):
        return module.sparse or module.max_norm is not None or module.scale_grad_by_freq
    if internals.is_norm(module):
        return module.momentum is None
    return isinstance(module, nn.EmbeddingBag | nn.AdaptiveLogSoftmaxWithLoss)

"""Tells the networks that run none of the user's Python, which a graph would not replay."""

from torch import nn
from torch.nn.modules import module as module_internals
from torch.nn.modules.batchnorm import _NormBase

_BUILTIN_MODULES = ("torch.nn.modules.", "spark_dl_ml.models")


def is_builtin(network: nn.Module) -> bool:
    hooked = any(
        value
        for name, value in vars(module_internals).items()
        if name.startswith("_global_")
        and name.endswith(("forward_hooks", "ward_pre_hooks", "backward_hooks"))
    )
    hooked |= any(p._backward_hooks or p._post_accumulate_grad_hooks for p in network.parameters())
    return not hooked and all(map(_is_plain, network.modules()))


def _is_plain(module: nn.Module) -> bool:
    if not type(module).__module__.startswith(_BUILTIN_MODULES) or _reads_the_device(module):
        return False
    for name, value in vars(module).items():
        if name.endswith("_hooks") and "ward_" in name and value:
            return False
        if callable(value) and not (getattr(value, "__module__", None) or "").startswith("torch."):
            return False
    return True


def _reads_the_device(module: nn.Module) -> bool:
    """Whether Python needs a value from it, as for the size of a result."""
    if isinstance(module, nn.Embedding):
        return module.sparse or module.max_norm is not None or module.scale_grad_by_freq
    if isinstance(module, _NormBase):
        return module.momentum is None
    return isinstance(module, nn.EmbeddingBag | nn.AdaptiveLogSoftmaxWithLoss)

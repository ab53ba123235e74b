"""All that we need of torch and that it offers no public name for."""

from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from spark_dl_ml._errors import private_name

_private = partial(private_name, "torch")


def is_norm(module: nn.Module) -> bool:
    """Whether it is a batch or instance normalization, which may keep running statistics."""
    return isinstance(module, _private(nn.modules.batchnorm, "_NormBase"))


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _private(nn.modules.batchnorm, "_BatchNorm"))


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, _private(nn.modules.dropout, "_DropoutNd"))


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dict of buffers, which also has those that are None."""
    return _private(module, "_buffers")


def has_hooks(network: nn.Module) -> bool:
    """Whether a forward or backward hook is on any of its modules or weights, or on all modules."""
    for names in (vars(nn.modules.module), *map(vars, network.modules())):
        if any(v for k, v in names.items() if k.endswith(("ward_hooks", "ward_pre_hooks"))):
            return True
    kinds = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return any(_private(each, kind) for each in network.parameters() for kind in kinds)


def without_output_capture(module: nn.Module) -> dict[str, Any] | None:
    """Return a module's state without Hugging Face's hooks for hidden states, if it has those.

    They cannot be pickled, and a call that needs them adds them again.
    """
    state, flag = dict(vars(module)), "_output_capturing_hooks_installed"
    hooks = state.get("_forward_hooks", {})
    origins = {key: getattr(hook, "__module__", None) for key, hook in hooks.items()}
    kept = [key for key in hooks if origins[key] != "transformers.utils.output_capturing"]
    if not state.pop(flag, False) and len(kept) == len(hooks):
        return None
    return state | {"_forward_hooks": OrderedDict((key, hooks[key]) for key in kept)}


def has_step_hooks(optimizer: optim.Optimizer) -> bool:
    return any(_private(optimizer, f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))


def is_view(tensor: Tensor) -> bool:
    return _private(tensor, "_is_view")()


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    _private(torch, "_foreach_mul_")(tensors, factor)


def tree_leaves(nest: Any) -> list[Any]:
    return _private("torch.utils._pytree", "tree_leaves")(nest)


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    return _private("torch.utils._pytree", "tree_map_only")(Tensor, function, nest)


def wrapper_tensor(cls: type, shape: tuple[int, ...], like: Tensor) -> Any:
    """Make an instance of a subclass that has a shape and a type, and no values of its own."""
    make = _private(Tensor, "_make_wrapper_subclass")
    return make(cls, shape, dtype=like.dtype, device=like.device)


def no_torch_function() -> Any:
    """Return the `__torch_function__` of a subclass that only has `__torch_dispatch__`."""
    return _private(torch, "_C._disabled_torch_function_impl")


def no_dispatch() -> Any:
    """Return a context in which operators ignore `__torch_dispatch__`."""
    return _private("torch.utils._mode_utils", "no_dispatch")()


def as_returned(exported: nn.Module, outputs: list[Any]) -> Any:
    """Put an exported program's flat outputs back into the structure that it returns."""
    return _private("torch.utils._pytree", "tree_unflatten")(
        outputs, _private(exported, "_out_spec")
    )


def graph_assert() -> Callable[[Any, str], None]:
    """Return the `assert` that a graph can hold."""
    return _private(torch, "_assert")


def set_group_timeout(group: Any, seconds: float) -> None:
    set_timeout = _private("torch.distributed.distributed_c10d", "_set_pg_timeout")
    set_timeout(timedelta(seconds=seconds), group)


def clear_cublas_workspaces() -> None:
    _private(torch, "_C._cuda_clearCublasWorkspaces")()


@cache
def operator_watcher() -> type:
    """Return a context manager's class. It calls `watch(operator, arguments, result)` for each."""

    class Watcher(_private("torch.utils._python_dispatch", "TorchDispatchMode")):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __init__(self, watch: Callable[[Any, Any, Any], None]) -> None:
            super().__init__()
            self.watch = watch

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Otherwise the first call imports the compiler, which takes seconds.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.watch(func, args, result := func(*args, **(kwargs or {})))
            return result

    return Watcher


def last_value(metric: Any) -> Any:
    """Return what a torchmetrics object gave for the last batch that it was called with."""
    return metric._forward_cache

"""Calls the hooks of Lightning 1, which modules from Horovod's time have and Lightning 2 drops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_WITH_OUTPUTS = ("training_epoch_end", "validation_epoch_end")
OF_CALLBACKS = ("on_init_start", "on_init_end", "on_epoch_start", "on_epoch_end")


@contextmanager
def calling(package: Any, module: Any, callbacks: list[Any]) -> Iterator[Any]:
    """Hide the module's old hooks for a block, and yield the callback that calls them."""
    hooks = {name: getattr(module, name) for name in _WITH_OUTPUTS if hasattr(module, name)}
    outputs: dict[str, list[Any]] = {name: [] for name in hooks}

    def tell(name: str, *arguments: Any) -> None:
        for callback in filter(lambda each: hasattr(each, name), callbacks):
            getattr(callback, name)(*arguments)

    def keep(name: str, output: Any) -> None:
        if name in hooks and output is not None:
            outputs[name].append(output)

    def end(name: str, trainer: Any) -> None:
        if name in hooks:
            hooks[name](outputs[name])
            outputs[name] = []
        tell("on_epoch_end", trainer, module)

    class OldHooks(package.Callback):
        def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
            tell("on_init_start", trainer)
            tell("on_init_end", trainer)

        def on_train_epoch_start(self, *arguments: Any) -> None:
            tell("on_epoch_start", *arguments)

        on_validation_epoch_start = on_train_epoch_start

        def on_train_batch_end(self, _: Any, __: Any, output: Any, *___: Any) -> None:
            keep("training_epoch_end", output)

        def on_validation_batch_end(self, _: Any, __: Any, output: Any, *___: Any) -> None:
            keep("validation_epoch_end", output)

        def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
            end("training_epoch_end", trainer)

        def on_validation_epoch_end(self, trainer: Any, _: Any) -> None:
            end("validation_epoch_end", trainer)

    vars(module).update(dict.fromkeys(hooks))
    try:
        yield OldHooks()
    finally:
        for name in hooks:
            del vars(module)[name]

"""Messages about code that the user passed and that nothing will call or train."""

import re
from collections.abc import Collection, Iterable

from spark_dl_ml._errors import WrongResult, suggest

# Lightning's and Hugging Face's words in the names of hooks, and Keras's for the same.
_SYNONYMS = (("start", "begin"), ("fit", "train"), ("trainepoch", "epoch"))


def own_methods(instance: object, libraries: tuple[str, ...]) -> list[str]:
    """Name the methods that an object's class has from outside these packages."""
    classes = (c for c in type(instance).__mro__[:-1] if not c.__module__.startswith(libraries))
    return sorted({name for cls in classes for name, each in vars(cls).items() if callable(each)})


def unused_hook_warnings(
    callback: object, methods: Iterable[str], called: Collection[str]
) -> list[str]:
    def plain(name: str) -> str:
        name = name.lower().replace("_", "")
        for theirs, ours in _SYNONYMS:
            name = name.replace(theirs, ours)
        return name

    meant = {plain(hook): hook for hook in called}
    return [
        f"Callback {type(callback).__name__} has a method {name}, which is never called. "
        + suggest(meant.get(plain(name), ""), called)
        for name in methods
        if re.match(r"on[_A-Z]", name) and name not in called
    ]


def unused_method_warnings(network: object, names: list[str], trains: bool) -> list[str]:
    if not names:
        return []
    instead = "trains it with the Params' loss and optimizer" if trains else "calls the network"
    return [
        f"{type(network).__name__} defines {', '.join(names)}, which "
        f"{'fit' if trains else 'transform'} does not call: it {instead} by itself."
    ]


def untrained_output(key: str, weights: list[str]) -> WrongResult:
    """Refuse an output that `transform` would give, or a term of the loss that would be lost."""
    untrained = f", so {', '.join(weights[:4])} would not train" if weights else ""
    remedy = "freeze those weights" if weights else "add it to the loss in a trainStep"
    return WrongResult(
        f"The model's output {key!r} reaches no loss{untrained}. A loss gets only its label's "
        f"output: add a label for this one to labelCols, {remedy}, or do not return it."
    )


def overruled_warning(param: str, by: str) -> str:
    return f"{param} does nothing, since {by}. Unset one of them."

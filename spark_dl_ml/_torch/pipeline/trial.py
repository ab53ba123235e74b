"""Cuts a network on the driver, and makes sure that its stages compute what the whole does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._torch.autograd_graph import leaves, only_the_graph
from spark_dl_ml._torch.pipeline import module_state
from spark_dl_ml._torch.pipeline.cuts import Cuts
from spark_dl_ml._torch.pipeline.stage import Stage, emptied, first_argument, with_first
from spark_dl_ml._torch.pipeline.tracing import CallTrace, CannotCut
from spark_dl_ml._torch.rollback import rolled_back, snapshot

Results = Callable[[], list[Tensor]]
"""Takes a step on a trial batch, and returns its losses and outputs."""

_THE_WAY = (
    "a block's first argument, as with a skip connection around several blocks, or a loss that "
    "adds up theirs"
)


def cut(network: nn.Module, step: Results, stages: int) -> Cuts:
    try:
        trace = CallTrace(network)
        for trains in (False, True):
            with _trying(network, trains):
                trace.watch(step)
        cuts = trace.cuts(stages)
        for trains in (False, True):
            _check_graph(network, step, cuts, trains)
            _compare(network, step, cuts, trains)
    except CannotCut as reason:
        raise ConfigError(
            f"strategy 'pipeline' cannot cut model, since {reason}. Use strategy 'fsdp'."
        ) from reason.__cause__
    return cuts


def _check_graph(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> None:
    """Cut the graph of a whole step, and see that no gradient would have to go around a cut."""
    reached, entries = list[set[Tensor]](), list[Tensor]()

    def cut_here(module: nn.Module, args: Any, kwargs: Any) -> Any:
        reached.append(leaves(given := first_argument(args, kwargs)))
        entries.append(given.detach().clone().requires_grad_())
        return with_first(args, kwargs, entries[-1])

    with _trying(network, trains), ExitStack() as hooks:
        for block in (network.get_submodule(cuts.calls[start]) for start in cuts.starts[1:]):
            hooks.enter_context(block.register_forward_pre_hook(cut_here, with_kwargs=True))
        results = step()
    names: dict[Tensor, str] = {each: repr(name) for name, each in network.named_parameters()}
    for index, used in enumerate([*reached, leaves(results)]):
        foreign = [*Stage(network, cuts, index).foreign, *entries[: max(index - 1, 0)]]
        for each in filter(used.__contains__, foreign):
            raise CannotCut(
                f"with cuts before {_first_blocks(cuts)}, stage {index} depends on "
                f"{names.get(each, 'an earlier stage')} by another way than {_THE_WAY}"
            )


def _compare(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> None:
    whole, staged = (_in_stages(network, step, each, trains) for each in (cuts.merged(1), cuts))
    if staged.trained != whole.trained or not all(map(_is_close, staged.results, whole.results)):
        raise CannotCut(
            f"with cuts before {_first_blocks(cuts)}, something passes from one stage to another "
            f"by another way than {_THE_WAY}"
        )
    for key, value in whole.changes.items():
        if isinstance(value, Tensor) and not _is_close(staged.changes.get(key), value):
            raise CannotCut(f"several stages change the buffer {'.'.join(key).lstrip('.')!r}")


def _is_close(found: Any, expected: Tensor) -> bool:
    is_like = isinstance(found, Tensor) and found.shape == expected.shape
    return is_like and torch.allclose(found, expected, rtol=1e-5, atol=1e-7, equal_nan=True)


@dataclass(frozen=True)
class _Outcome:
    results: list[Tensor]
    trained: set[Tensor]
    """The parameters that a backward pass would reach."""
    changes: module_state.Changes


def _in_stages(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> _Outcome:
    """Take two steps, as the second may read what another stage has left from the first."""
    passed: list[Any] = [None, None]
    trained, parameters, changes = set[Tensor](), set(network.parameters()), []
    for index in range(len(cuts.starts)):
        stage = Stage(network, cuts, index)
        received = [each.detach().requires_grad_() if index else None for each in passed]
        try:
            with _trying(network, trains), _without(stage.foreign):
                before = snapshot(network)
                passed = [stage.run(step, each, seed=0) for each in received]
                changes.append(module_state.changes(network, before))
        except Exception as error:
            raise CannotCut(
                f"with cuts before {_first_blocks(cuts)}, stage {index} does not run without the "
                f"others' weights and results ({summarize(error)})"
            ) from error
        reached = leaves(passed[0])
        trained = (reached & parameters) | (trained if received[0] in reached else set())
    return _Outcome([*passed[0], *passed[1]], trained, module_state.merge(changes))


def _first_blocks(cuts: Cuts) -> str:
    return " and ".join(repr(cuts.calls[start]) for start in cuts.starts[1:])


@contextmanager
def _trying(network: nn.Module, trains: bool) -> Iterator[None]:
    with rolled_back(network), only_the_graph():
        network.train(trains)
        yield


@contextmanager
def _without(parameters: list[nn.Parameter]) -> Iterator[None]:
    values = [each.data for each in parameters]
    for parameter in parameters:
        parameter.data = emptied(parameter)
    try:
        yield
    finally:
        for parameter, data in zip(parameters, values, strict=True):
            parameter.data = data

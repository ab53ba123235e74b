"""Cuts a network on the driver, and makes sure that its stages compute what the whole does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._torch.autograd_graph import leaves, only_the_graph
from spark_dl_ml._torch.pipeline.cuts import Cuts
from spark_dl_ml._torch.pipeline.stage import Stage, emptied
from spark_dl_ml._torch.pipeline.tracing import CallTrace, CannotCut
from spark_dl_ml._torch.rollback import rolled_back

Results = Callable[[], list[Tensor]]
"""Takes a step on a trial batch, and returns its losses and outputs."""


def cut(network: nn.Module, step: Results, stages: int) -> Cuts:
    try:
        trace = CallTrace(network)
        for trains in (False, True):
            with _trying(network, trains):
                trace.watch(step)
        cuts = trace.cuts(stages)
        for trains in (False, True):
            _compare(network, step, cuts, trains)
    except CannotCut as reason:
        raise ConfigError(
            f"strategy 'pipeline' cannot cut model, since {reason}. Use strategy 'fsdp'."
        ) from reason.__cause__
    return cuts


def _compare(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> None:
    expected, all_trained = _in_stages(network, step, cuts.merged(1), trains)
    found, trained = _in_stages(network, step, cuts, trains)
    close = partial(torch.allclose, rtol=1e-5, atol=1e-7, equal_nan=True)
    pairs = zip(found, expected, strict=True)
    if trained != all_trained or not all(a.shape == b.shape and close(a, b) for a, b in pairs):
        raise CannotCut(
            f"more than the first argument of {_first_blocks(cuts)} comes from earlier blocks, as "
            "with a skip connection around several blocks, or a loss that adds up theirs"
        )


def _in_stages(
    network: nn.Module, step: Results, cuts: Cuts, trains: bool
) -> tuple[list[Tensor], set[Tensor]]:
    """Return the step's results, and the parameters that a backward pass would reach."""
    passed: Any = None
    trained, parameters = set[Tensor](), set(network.parameters())
    for index in range(len(cuts.starts)):
        stage = Stage(network, cuts, index)
        received = passed.detach().requires_grad_() if index else None
        try:
            with _trying(network, trains), _without(stage.foreign):
                passed = stage.run(step, received, seed=0)
        except Exception as error:
            raise CannotCut(
                f"with cuts before {_first_blocks(cuts)}, stage {index} does not run without the "
                f"others' weights and results ({summarize(error)})"
            ) from error
        reached = leaves(passed)
        if used := reached & set(stage.foreign):
            name = next(name for name, each in network.named_parameters() if each in used)
            raise CannotCut(f"a step uses {name!r} outside of the block that it belongs to")
        trained = (reached & parameters) | (trained if received in reached else set())
    return passed, trained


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

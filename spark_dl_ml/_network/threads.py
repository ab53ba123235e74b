"""Decides how many threads a network gains from. The same network always gets the same answer."""

from collections.abc import Sequence
from statistics import fmean

from spark_dl_ml._core.framework import Framework
from spark_dl_ml._network.planner import TrainPlan

# A thread is worth waking for about this many multiply-adds of one layer, or 0.1 ms of a core.
_PER_THREAD = 2_000_000


def useful_threads(framework: Framework, plan: TrainPlan) -> int:
    config, example = plan.setup.config, plan.setup.example
    rows = min(config.batch_size, plan.setup.rows) / config.workers / config.accumulation_steps
    layers: Sequence[int] = framework.multiply_adds(plan.network, example.inputs) or [0]
    return max(1, int(fmean(layers) * rows / max(1, example.rows) / _PER_THREAD))

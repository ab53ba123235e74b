"""Tells the user what a fit has decided, and which Param changes each decision."""

from collections.abc import Sequence

from spark_dl_ml._data.columns import describe
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._log import log
from spark_dl_ml._ml.fit.transport import Transport
from spark_dl_ml._train.planner import TrainPlan
from spark_dl_ml._train.trainer import EpochRecord

# In a shorter time, most of the talk is only the wait for the first step.
_LEAST_SECONDS = 2


def advice_on_workers(history: Sequence[EpochRecord], workers: int) -> str | None:
    """Say so if the workers lose about as much by talking as they gain by sharing the rows."""
    later = history[1:] or history
    talk, whole = (
        sum(e.get(key, 0) for e in later) for key in ("communication_seconds", "seconds")
    )
    if workers == 1 or talk < max(_LEAST_SECONDS, 0.8 * (1 - 1 / workers) * whole):
        return None
    return (
        f"The {workers} workers spent {talk / whole:.0%} of their time on each other, so fewer "
        "would probably be faster. Lower numWorkers, or raise batchSize."
    )


def log_plan(plan: TrainPlan, manifest: Manifest, transport: Transport) -> None:
    counts = count_rows(manifest.train), count_rows(manifest.validation), manifest.dropped
    log.info("%d rows train, %d validate, and %d are dropped", *counts)
    way = transport.store.location.url if transport.is_shared else "Spark itself"
    log.info("Weights and any staged rows pass through %s (storePath)", way)
    for spec in plan.collator.inputs:
        given = describe(spec.columns), spec.dtype, list(spec.shape)
        log.info("The network gets %s as %s %s (inputTypes, inputShapes)", *given)
    for head, spec in zip(plan.setup.heads, plan.collator.labels, strict=False):
        taken = head.key, head.link or "plain values", head.task, head.label, spec.dtype
        log.info("Output %r gives %s, for %s on label %r as %s (task, loss)", *taken)
    if (config := plan.setup.config).patience is not None:
        goal = "high" if config.greater_is_better else "low"
        log.info("Early stopping wants %s %s (greaterIsBetter)", config.monitor, goal)

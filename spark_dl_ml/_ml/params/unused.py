"""Warns of Params that are set, but that the other Params or the network leave without effect."""

from collections.abc import Sequence

from spark_dl_ml._errors import warn
from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml._ml.params.groups import OutputParams
from spark_dl_ml._network.heads import UNNAMED, Head


def warn_of_output_params(params: OutputParams, heads: Sequence[Head]) -> None:
    tasks = ", ".join(sorted({repr(head.task) for head in heads}))
    if not any("probability" in head.roles for head in heads):
        named = [
            name for name in ("probabilityCol", "rawPredictionCol") if params.getOrDefault(name)
        ]
        warn_if_set(
            params, [*named, "thresholds"], f"for task {tasks}. Set task, if the output is classes"
        )
    if heads and not heads[0].classes:
        warn_if_set(params, ["labelIndexCol"], "for a model that has no labels")
    if heads and not heads[0].labels and params.getPredictedLabelCol():
        warn_if_set(params, ["predictedLabelCol"], "for a model that has no labels")
    if params.getHandleInvalid() != "keep":
        warn_if_set(params, ["errorCol"], "unless handleInvalid is 'keep'")
    if params.getPredictionCol() and all(
        h.data_type is not None and h.key != UNNAMED for h in heads
    ):
        warn_if_set(params, ["predictionCol"], "where outputSchema names the columns")
    if not any(head.uses_threshold for head in heads):
        warn_if_set(
            params,
            ["threshold"],
            f"for this output of task {tasks}: it is for two classes, or multilabel",
        )


def warn_if_set(params: HasParams, names: Sequence[str], reason: str) -> None:
    for name in filter(params.hasParam, names):
        if params.isSet(name) and params.getOrDefault(name) != params._defaults()[name]:
            warn(f"{name} does nothing {reason}.", stacklevel=3)

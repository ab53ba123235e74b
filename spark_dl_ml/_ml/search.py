"""The Spark ML stages for successive halving."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyspark.ml import Estimator, Model
from pyspark.ml.param import Param
from pyspark.ml.util import MetaAlgorithmReadWrite
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from spark_dl_ml._cluster.job_pool import run_in_pool
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._ml import candidates, plots
from spark_dl_ml._ml.candidates import Candidate
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, SecretParam
from spark_dl_ml._ml.persistence import Persistent, SavedStage
from spark_dl_ml._train.metrics import greater_is_better

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _param_map(value: dict[Param, Any]) -> dict[Param, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, Param) for key in value):
        raise TypeError("Expected dicts from Params to values, as ParamGridBuilder builds.")
    for param, entry in value.items():
        if isinstance(param, SecretParam):
            param.refuse_in_grid(entry)
    return dict(value)


class HalvingSearchModel(Model, Persistent):
    """What `HalvingSearch.fit` returns. It scores with `bestModel`.

    >>> search = HalvingSearch(estimator=net, estimatorParamMaps=grid).fit(train)
    >>> search.transform(test), search.trials, search.bestModel
    """

    bestModel: Any
    """A TorchModel or KerasModel, or a PipelineModel if a Pipeline was searched."""
    _facts: dict[str, Any]

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each map: its Params, last `epoch`, metric, `status` and `error`."""
        return pd.DataFrame(self._facts["trials"]).rename_axis("trial")

    def plotTrials(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each trial's metric by epoch, with matplotlib."""
        best = list(self.trials["status"]).index("best")
        return plots.plot_trials(self._facts["scores"], best, self._facts["metric"], ax)

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        copied = super().copy(extra)
        copied.bestModel = self.bestModel.copy(extra)
        return copied

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self.bestModel.transform(dataset)

    def _contents(self) -> SavedStage:
        return SavedStage(params={}, facts=self._facts, stages={"bestModel": self.bestModel})

    def _restore(self, contents: SavedStage) -> None:
        self._facts, self.bestModel = contents.facts, contents.stages["bestModel"]


class HalvingSearch(stubs.HalvingSearch, Estimator[HalvingSearchModel], Persistent):
    """Trains all candidates briefly and side by side, then ever fewer of them for ever longer.

    Survivors continue from their own state, and the winner trains to the estimator's `epochs`.
    If the estimator holds no rows out for validation, a fifth are.

    >>> search = HalvingSearch(estimator=net, estimatorParamMaps=grid).fit(train)
    >>> search.trials
    """

    estimator = AutoParam(
        "A TorchEstimator, a KerasEstimator, or a Pipeline that ends in one.", to.anything
    )
    estimatorParamMaps = AutoParam(
        "The candidates, as ParamGridBuilder builds them.", to.list_of(_param_map)
    )
    metric = AutoParam("The entry of history that ranks the candidates.", to.text, "val_loss")
    greaterIsBetter = AutoParam("If unset, the metric itself must say.", to.flag)
    minEpochs = AutoParam("The epochs that every candidate gets.", to.whole(1), 1)
    reductionFactor = AutoParam(
        "Each round keeps one in so many candidates, and trains them to so many times the epochs.",
        to.number(1),
        3,
    )

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        copied = super().copy(extra)
        estimator = copied.getEstimator()
        return copied.setEstimator(estimator and estimator.copy(extra))

    def _fit(self, dataset: DataFrame) -> HalvingSearchModel:
        estimator, maps = self.getEstimator(), self.getEstimatorParamMaps()
        metric = self.getMetric()
        verbose = candidates.network_in(estimator).getVerbose()
        if not maps:
            raise ConfigError("estimatorParamMaps is required. Build it with ParamGridBuilder.")
        candidates.check_maps(estimator, maps)
        with Workspace() as workspace:
            prepared = candidates.prepare(estimator, maps, dataset, metric, workspace)
            everyone = list(map(self._with_direction, prepared))
            candidates.check_same_split(everyone)
            winner = halve(
                [each for each in everyone if each.error is None],
                partial(_train, dataset.sparkSession, verbose),
                self.getMinEpochs(),
                self.getReductionFactor(),
            )
            errors = [each.error for each in everyone if each.error]
            if winner is None:
                raise errors[0]
            model = HalvingSearchModel()._resetUid(self.uid)
            model.bestModel = winner.model()
            outcomes = [each.conclude(each is winner) for each in everyone]
        if errors:
            warn(f"{len(errors)} of {len(maps)} trials failed. See `trials`.")
        rows = zip(candidates.describe_maps(maps), outcomes, strict=True)
        model._facts = {
            "metric": metric,
            "trials": [params | outcome for params, outcome in rows],
            "scores": [each.scores for each in everyone],
        }
        return model

    def _with_direction(self, candidate: Candidate) -> Candidate:
        if candidate.fit:
            candidate.greater_is_better = greater_is_better(
                "metric", self.getMetric(), candidate.fit.plan.directions, self.getGreaterIsBetter()
            )
        return candidate

    def _contents(self) -> SavedStage:
        params = self._values_to_save()
        stages = {"estimator": params.pop("estimator")} if "estimator" in params else {}
        maps = params.pop("estimatorParamMaps", [])
        grid = [[[p.parent, p.name, value] for p, value in each.items()] for each in maps]
        for _, name, value in (entry for each in grid for entry in each if not to.is_json(entry)):
            raise ConfigError(
                f"A grid is saved as JSON, but has {name}={value!r}. Search over names, numbers "
                "and modelParams."
            )
        if maps:
            candidates.check_maps(self.getEstimator(), maps)
        return SavedStage(params=params, facts={"grid": grid}, stages=stages)

    def _restore(self, contents: SavedStage) -> None:
        self.setEstimator(estimator := contents.stages.get("estimator"))
        if grid := contents.facts["grid"]:
            owners = MetaAlgorithmReadWrite.getUidMap(estimator)
            self.setEstimatorParamMaps(
                [{owners[uid].getParam(name): value for uid, name, value in each} for each in grid]
            )


def halve(
    trials: Sequence[Candidate],
    train: Callable[[list[Candidate], int | None], None],
    min_epochs: int,
    factor: float,
) -> Candidate | None:
    """Return the trained winner, unless all fail. `train` goes to an epoch, or to the end."""
    alive, dropped, epoch = list(trials), list[Candidate](), min_epochs
    while alive:
        train([each for each in alive if not each.has_ended], epoch if len(alive) > 1 else None)
        sound = [each for each in alive if each.rank_score is not None]
        ranked = sorted(sound, key=lambda each: each.rank_score or 0, reverse=True)
        if ranked and all(each.has_ended for each in ranked):
            return ranked[0]
        kept = max(1, min(len(alive) - 1, math.ceil(len(alive) / factor)))
        # Candidates that differ only in when they stop are tied until the first of them does.
        kept += sum(each.rank_score == ranked[kept - 1].rank_score for each in ranked[kept:])
        alive, dropped = ranked[:kept], ranked[kept:] + dropped
        if not alive:  # The best of those that were dropped last gets another chance.
            alive, dropped = dropped[:1], dropped[1:]
        epoch = math.ceil(epoch * factor)
    return None


def _train(spark: SparkSession, verbose: int, alive: list[Candidate], until: int | None) -> None:
    """Train the candidates side by side. Each keeps its own result or error."""
    results = run_in_pool(
        spark,
        [partial(each.train, until) for each in alive],
        min_slots=min((each.fit.workers for each in alive if each.fit), default=1),
        title=(f"to epoch {until}" if until else "to the end") if verbose and alive else None,
    )
    with closing(results):
        list(results)

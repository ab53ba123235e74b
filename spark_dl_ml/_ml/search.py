"""Successive halving over a grid, for an estimator or a Pipeline that ends in one."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyspark.ml import Estimator, Model, Pipeline, PipelineModel
from pyspark.ml.param import Param
from pyspark.ml.util import MetaAlgorithmReadWrite
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from spark_dl_ml._cluster.job_pool import run_in_pool
from spark_dl_ml._errors import Cancelled, ConfigError, summarize, warn
from spark_dl_ml._ml import plots
from spark_dl_ml._ml.estimator import BaseEstimator
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, SecretParam
from spark_dl_ml._ml.persistence import Persistent, SavedStage
from spark_dl_ml._train.metrics import greater_is_better

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ParamMap = dict[Param, Any]

_VALIDATION_FRACTION = 0.2


def _param_map(value: dict[Param, Any]) -> dict[Param, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, Param) for key in value):
        raise TypeError("Expected dicts from Params to values, as ParamGridBuilder builds.")
    for param, entry in value.items():
        if isinstance(param, SecretParam):
            param.refuse_in_grid(entry)
    return dict(value)


@dataclass
class Candidate:
    """One point of the grid: its fit, or the error that ended it."""

    metric: str
    fit: Fit | None = None
    estimator: BaseEstimator | None = None
    earlier: PipelineModel | None = None
    """The fitted stages before the network, in a Pipeline."""
    greater_is_better: bool = False
    error: Exception | None = None

    @property
    def scores(self) -> list[float]:
        return [each[self.metric] for each in self.fit.history] if self.fit else []

    @property
    def score(self) -> float:
        """The metric of the weights that a fit would return now."""
        return self.scores[self.fit.result.kept_epoch - 1] if self.fit and self.scores else math.nan

    @property
    def rank_score(self) -> float | None:
        """A score of which greater is better. None once it has failed."""
        if self.error:
            return None
        return self.score if self.greater_is_better else -self.score

    @property
    def has_ended(self) -> bool:
        return self.fit is None or self.fit.has_ended

    def train(self, until: int | None) -> None:
        assert self.fit is not None
        try:
            self.fit.launch(until)
            if not math.isfinite(self.score):
                raise ArithmeticError(f"{self.metric} became {self.score}.")
        except Cancelled:
            raise
        except Exception as error:
            self.error = error

    def model(self) -> Model:
        assert self.estimator is not None
        assert self.fit is not None
        model = self.estimator._make_model(self.fit)
        return PipelineModel([*self.earlier.stages, model]) if self.earlier else model

    def conclude(self, is_best: bool) -> dict[str, Any]:
        """End its MLflow run, and return its part of the table of trials."""
        status = "best" if is_best else "finished" if self.has_ended else "dropped"
        status = "failed" if self.error else status
        if self.fit:
            self.fit.finish()
            self.fit.logger.tag("spark_dl_ml.trial", status)
            self.fit.logger.end("FAILED" if self.error else "FINISHED")
        return {
            "epoch": len(self.scores),
            self.metric: None if self.error else self.score,
            "status": status,
            "error": summarize(self.error).partition("\n")[0] if self.error else None,
        }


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
        verbose = _network_in(estimator).getVerbose()
        if not maps:
            raise ConfigError("estimatorParamMaps is required. Build it with ParamGridBuilder.")
        _check_maps(estimator, maps)
        with Workspace() as workspace:
            everyone = list(self._candidates(dataset, workspace))
            _check_same_split(everyone)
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
        rows = zip(_describe_maps(maps), outcomes, strict=True)
        model._facts = {
            "metric": self.getMetric(),
            "trials": [params | outcome for params, outcome in rows],
            "scores": [each.scores for each in everyone],
        }
        return model

    def _candidates(self, dataset: DataFrame, workspace: Workspace) -> Iterator[Candidate]:
        """Check and stage each map's fit. Earlier stages are fitted once for each setting."""
        estimator, metric = self.getEstimator(), self.getMetric()
        network = _network_in(estimator)
        fitted: list[tuple[ParamMap, PipelineModel, DataFrame]] = []

        def fit_earlier(own: ParamMap) -> tuple[PipelineModel, DataFrame]:
            for known, model, rows in fitted:
                if known == own:
                    return model, rows
            model = Pipeline(stages=estimator.getStages()[:-1]).copy(own).fit(dataset)
            fitted.append((own, model, model.transform(dataset)))
            return fitted[-1][1:]

        for index, each in enumerate(self.getEstimatorParamMaps()):
            candidate, rows = Candidate(metric), dataset
            own = {param: value for param, value in each.items() if param.parent != network.uid}
            try:
                if isinstance(estimator, Pipeline):
                    candidate.earlier, rows = fit_earlier(own)
                net = candidate.estimator = network._candidate(index, each)
                splits = [*filter(net.hasParam, ("validationIndicatorCol", "validationFraction"))]
                if splits and not any(map(net.getOrDefault, splits)):
                    net._set(validationFraction=_VALIDATION_FRACTION)
                fit = candidate.fit = net._prepare(net._source(rows), workspace)
            except Exception as error:
                candidate.error = error
            else:
                fit.logger.params |= {f"{p.parent}.{p.name}": value for p, value in own.items()}
                candidate.greater_is_better = greater_is_better(
                    "metric", metric, fit.plan.directions, self.getGreaterIsBetter()
                )
            yield candidate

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
            _check_maps(self.getEstimator(), maps)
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


def _network_in(estimator: Any) -> BaseEstimator:
    """Return the stage that trains the network: the estimator itself, or a Pipeline's last."""
    last = estimator.getStages()[-1:] if isinstance(estimator, Pipeline) else [estimator]
    if not last or not isinstance(last[0], BaseEstimator):
        raise ConfigError(
            "estimator must be a TorchEstimator, a KerasEstimator, or a Pipeline that ends in one. "
            "The estimator of a task, such as TabularClassifier, will do too."
        )
    return last[0]


def _check_maps(estimator: Estimator, maps: Sequence[ParamMap]) -> None:
    """Refuse a Param of another stage, which Spark would ignore, making all trials the same."""
    owners = MetaAlgorithmReadWrite.getUidMap(estimator)
    for param in (param for each in maps for param in each):
        if param.parent not in owners:
            raise ConfigError(
                f"estimatorParamMaps has {param.name} of {param.parent}, which is not in "
                "estimator. Build the grid from the very stages that you search over."
            )
        if param.parent == estimator.uid and isinstance(estimator, Pipeline):
            raise ConfigError("A grid cannot replace a Pipeline's stages. Search each Pipeline.")


def _check_same_split(everyone: Sequence[Candidate]) -> None:
    """Refuse to rank candidates that are validated on different rows."""
    splits = {
        (fraction, each.fit.params.getSeed())
        for each in everyone
        if each.fit and each.metric.startswith("val_")
        if (fraction := each.fit.params.getValidationFraction())
    }
    if len(splits) > 1:
        raise ConfigError(
            "The grid changes seed or validationFraction, which choose the held-out rows, so its "
            "scores cannot be compared. Mark those rows with validationIndicatorCol."
        )


def _describe_maps(maps: Sequence[ParamMap]) -> list[dict[str, Any]]:
    """Describe maps by name, with the stage's uid where names clash, and objects as text."""
    counts = Counter(param.name for param in {param for each in maps for param in each})
    return [
        {
            (param.name if counts[param.name] == 1 else f"{param.parent}.{param.name}"): (
                value if to.is_json(value) else getattr(value, "__name__", str(value)[:200])
            )
            for param, value in each.items()
        }
        for each in maps
    ]

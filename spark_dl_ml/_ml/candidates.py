"""The points of a grid as trials, over a bare estimator or the last stage of a Pipeline."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.ml import Estimator, Model, Pipeline, PipelineModel
from pyspark.ml.param import Param
from pyspark.ml.util import MetaAlgorithmReadWrite
from pyspark.sql import DataFrame

from spark_dl_ml._errors import Cancelled, ConfigError, summarize
from spark_dl_ml._ml.estimator import BaseEstimator
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.params.converters import is_json

ParamMap = dict[Param, Any]

_VALIDATION_FRACTION = 0.2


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
        model = self.estimator._finish(self.fit)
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


def network_in(estimator: Any) -> BaseEstimator:
    """Return the stage that trains the network: the estimator itself, or a Pipeline's last."""
    last = estimator.getStages()[-1:] if isinstance(estimator, Pipeline) else [estimator]
    if not last or not isinstance(last[0], BaseEstimator):
        raise ConfigError(
            "estimator must be a TorchEstimator, a KerasEstimator, or a Pipeline that ends in one. "
            "The estimator of a task, such as TabularClassifier, will do too."
        )
    return last[0]


def check_maps(estimator: Estimator, maps: Sequence[ParamMap]) -> None:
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


def prepare(
    estimator: Estimator,
    maps: Sequence[ParamMap],
    dataset: DataFrame,
    metric: str,
    workspace: Workspace,
) -> Iterator[Candidate]:
    """Check and stage each map's fit. A Pipeline's earlier stages are fitted once per setting."""
    network = network_in(estimator)
    fitted: list[tuple[ParamMap, PipelineModel, DataFrame]] = []

    def fit_earlier(pipeline: Pipeline, own: ParamMap) -> tuple[PipelineModel, DataFrame]:
        for known, model, rows in fitted:
            if known == own:
                return model, rows
        model = Pipeline(stages=pipeline.getStages()[:-1]).copy(own).fit(dataset)
        fitted.append((own, model, model.transform(dataset)))
        return fitted[-1][1:]

    for index, each in enumerate(maps):
        candidate, rows = Candidate(metric), dataset
        own = {param: value for param, value in each.items() if param.parent != network.uid}
        try:
            if isinstance(estimator, Pipeline):
                candidate.earlier, rows = fit_earlier(estimator, own)
            net = candidate.estimator = network._candidate(index, each)
            splits = [*filter(net.hasParam, ("validationIndicatorCol", "validationFraction"))]
            if splits and not any(map(net.getOrDefault, splits)):
                net._set(validationFraction=_VALIDATION_FRACTION)
            candidate.fit = net._prepare(rows, workspace)
            candidate.fit.logger.note_params({f"{p.parent}.{p.name}": v for p, v in own.items()})
        except Exception as error:
            candidate.error = error
        yield candidate


def check_same_split(everyone: Sequence[Candidate]) -> None:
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


def describe_maps(maps: Sequence[ParamMap]) -> list[dict[str, Any]]:
    """Describe maps by name, with the stage's uid where names clash, and objects as text."""
    counts = Counter(param.name for param in {param for each in maps for param in each})
    return [
        {
            (param.name if counts[param.name] == 1 else f"{param.parent}.{param.name}"): (
                value if is_json(value) else getattr(value, "__name__", str(value)[:200])
            )
            for param, value in each.items()
        }
        for each in maps
    ]

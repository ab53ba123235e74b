"""The Estimator that each framework's extends. It turns Params into a `Fit`, and runs it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from typing import Any, Generic, TypeVar

from pyspark.ml import Estimator, Model
from pyspark.ml.param import Param, Params
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from spark_dl_ml._cluster import paths
from spark_dl_ml._cluster.job_pool import run_in_pool
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.identity import describe_map
from spark_dl_ml._ml.fit.petastorm import PetastormSource
from spark_dl_ml._ml.fit.sources import FrameSource, ParquetSource, Source
from spark_dl_ml._ml.fit.tracking import FitLogger
from spark_dl_ml._ml.fit.workspace import Workspace
from spark_dl_ml._ml.mlflow_runs import MlflowRun, active_run
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params.groups import ClusterParams, EstimatorParams
from spark_dl_ml._ml.persistence import HoldsObjects, SavedStage
from spark_dl_ml._train.framework import load_training

# Training a Model further keeps its values for each group in which the estimator sets nothing.
_INHERITED = (("featuresCol", "featuresCols"), ("preprocess",), ("predictStep", "outputSchema"))


def _training_further(fitted: Any, estimator: Any, source: Source) -> Any:
    """Return a copy of the estimator with a fitted Model's network, and its Params if unset."""
    wanted = estimator._model_class
    if not isinstance(fitted, wanted):
        raise ConfigError(
            f"model is a {type(fitted).__name__}, but {type(estimator).__name__} goes on only from "
            f"a {wanted.__name__}. Of a Pipeline or a search, pass the stage that has the network."
        )
    _check_classes(fitted, source)
    own = Params.copy(estimator)._set(model=fitted.getModel())
    groups = [group for group in _INHERITED if not any(map(own.isSet, group))]
    names = [name for group in groups for name in group]
    same_inputs = "featuresCol" in names or own._feature_names() == fitted._feature_names()
    own._keeps_order = fitted._keeps_order and same_inputs
    if "preprocess" in names and same_inputs:
        names += [name for name in ("inputShapes", "inputTypes") if not own.isSet(name)]
    return own._set(**{name: fitted.getOrDefault(name) for name in names if fitted.isSet(name)})


def _check_classes(fitted: NetworkModel, source: Source) -> None:
    """Refuse a label that an indexer has numbered anew, as it does by frequency."""
    for head in fitted._heads:
        if head.label and head.class_names and source.schema.has(head.label):
            now = source.schema.for_preprocess(head.label, "labelCol", "").class_names
            if now and now != head.class_names[: len(now)]:
                raise DataError(
                    f"Column {head.label!r} numbers its classes as {list(now)[:8]}, but model was "
                    f"fitted on {list(head.class_names)[:8]}. Index the new rows with the "
                    "StringIndexerModel of the first fit."
                )


M = TypeVar("M", bound=Model)


class BaseEstimator(Estimator[M], ClusterParams, HoldsObjects, Generic[M]):
    """Runs fits, whatever Params describe them."""

    _model_class: type[Any]
    _inherited_run: MlflowRun | None = None
    _grid_point: list[Any] | None = None
    """The Params in which a copy differs. Every kind of search makes its candidates as copies."""

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        self.storageOptions.refuse_in_grid((extra or {}).get(self.storageOptions))
        copied = super().copy(extra)
        # CrossValidator copies in the user's thread, and then fits in others, which see no run.
        copied._inherited_run = active_run() or self._inherited_run
        copied._grid_point = (self._grid_point or []) + describe_map(extra or {})
        return copied

    def fitMultiple(
        self, dataset: DataFrame, paramMaps: Sequence[dict[Param, Any]]
    ) -> Iterator[tuple[int, M]]:
        """Fit a model for each map, side by side, and yield `(index, model)` as they finish.

        Maps that use the same columns share one staging. All are checked before any is trained.
        """
        estimators = [self._candidate(index, each) for index, each in enumerate(paramMaps)]
        with Workspace() as workspace:
            fits = [each._prepare(each._source(dataset), workspace) for each in estimators]
            return run_in_pool(
                dataset.sparkSession,
                [partial(e._train, fit) for e, fit in zip(estimators, fits, strict=True)],
                min_slots=min((fit.workers for fit in fits), default=1),
                title="trials" if self.getVerbose() else None,
                clean_up=workspace.pop_all().close,
            )

    def fitOnParquet(self, path: str | PathLike[str]) -> M:
        """Train on a Parquet file, folder or glob where it is, with nothing staged.

        Partition folders become columns, and the arrays and images of a Petastorm data set are
        decoded. The driver and all executors must reach `path`.
        """
        if self.getDataBackend() != "arrow":
            warn("dataBackend does nothing in fitOnParquet, which uses Arrow.")
        spark = SparkSession.active()
        location = paths.locate(spark, fspath(path), self.getStorageOptions())
        return self._fit_source(ParquetSource(spark, location))

    def _candidate(self, index: int, extra: dict[Param, Any]) -> Self:
        """Copy it for one map. Even equal maps, which run at once, get their own checkpoints."""
        copied = self.copy(extra)
        copied._grid_point = [*(copied._grid_point or ()), index]
        return copied

    def _fit(self, dataset: DataFrame) -> M:
        return self._fit_source(self._source(dataset))

    def _source(self, dataset: DataFrame) -> Source:
        if self.getDataBackend() == "petastorm":
            return PetastormSource(dataset, self._framework, bool(self.getStorageOptions()))
        return FrameSource(dataset)

    def _fit_source(self, source: Source) -> M:
        with Workspace() as workspace, self._custom_object_scope():
            return self._train(self._prepare(source, workspace, alone=True), self.getVerbose())

    def _prepare(self, source: Source, workspace: Workspace, alone: bool = False) -> Fit:
        """Check and stage a fit. Only one that runs `alone` may log into the active MLflow run."""
        here = active_run()
        run = (here or self._inherited_run) if self.getLogToMlflow() else None
        params = self._shown_values()
        logger = FitLogger(run, type(self).__name__, params, direct=alone and here is not None)
        workspace.callback(logger.close)
        with self._custom_object_scope():
            fit = Fit(self._fit_params(source), source, workspace, logger)
            fit.check(load_training(self._framework), self._grid_point)
            fit.stage()
        return fit

    def _train(self, fit: Fit, verbose: int = 0) -> M:
        fit.launch(verbose=verbose)
        return self._make_model(fit)

    def _make_model(self, fit: Fit) -> M:
        model = fit.collect(self._model_class)
        model._note_fit(self)
        return model

    def _fit_params(self, source: Source) -> EstimatorParams:
        raise NotImplementedError


class NetworkEstimator(BaseEstimator[M], EstimatorParams, Generic[M]):
    """Fits the network in its `model` Param."""

    def _fit_params(self, source: Source) -> EstimatorParams:
        given = self.getModel()
        return _training_further(given, self, source) if isinstance(given, Model) else self

    def _contents(self) -> SavedStage:
        if not isinstance(fitted := self.getModel(), NetworkModel):
            return super()._contents()
        return replace(self.copy().setModel(None)._contents(), stages={"model": fitted})

    def _restore(self, contents: SavedStage) -> None:
        super()._restore(contents)
        self._set(**contents.stages)

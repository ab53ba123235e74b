"""The Estimator that each framework's extends. It turns Params into a `Fit`, and runs it."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from os import PathLike, fspath
from typing import Any, ClassVar, Generic, TypeVar

from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.job_pool import run_in_pool
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.progress import ProgressBar
from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.framework import load_framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._fit.checks import FitChecks
from spark_dl_ml._fit.devices import check_device
from spark_dl_ml._fit.fit import Fit
from spark_dl_ml._fit.recovery import Recovery, describe_map
from spark_dl_ml._fit.workspace import Workspace
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.persistence import HoldsObjects
from spark_dl_ml._mlflow.fit_logger import FitLogger, MlflowRun, active_run
from spark_dl_ml._network.builder import NetworkBuilder
from spark_dl_ml._network.dry_run import DryRun
from spark_dl_ml._network.features import Features
from spark_dl_ml._params import converters, unused
from spark_dl_ml._params.groups import EstimatorParams
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._sources.dataframe import FrameSource
from spark_dl_ml._sources.parquet import ParquetSource
from spark_dl_ml._sources.petastorm import PetastormSource
from spark_dl_ml._sources.source import Source
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._transform.outputs import output_columns

M = TypeVar("M", bound=NetworkModel)


class NetworkEstimator(Estimator[M], EstimatorParams, HoldsObjects, Generic[M]):
    _model_class: ClassVar[type[NetworkModel]]
    _inherited_run: MlflowRun | None = None
    _grid_point: list[Any] | None = None
    """Set on a copy, since that is how every kind of search makes its candidates."""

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
            trials = [e._prepare(e._source(dataset), workspace, alone=False) for e in estimators]
            return run_in_pool(
                dataset.sparkSession,
                [partial(e._finish, trial) for e, trial in zip(estimators, trials, strict=True)],
                min_slots=min((trial.workers for trial in trials), default=1),
                title="trials" if self.getVerbose() else None,
                clean_up=workspace.pop_all().close,
            )

    def fitOnParquet(self, path: str | PathLike[str]) -> M:
        """Train on a Parquet file or folder where it is, with nothing staged.

        Partition folders become columns, and the arrays and images of a Petastorm data set are
        decoded. The driver and all executors must reach `path`.
        """
        if self.getDataBackend() != "arrow":
            warnings.warn(
                "dataBackend does nothing in fitOnParquet, which uses Arrow.", stacklevel=2
            )
        location = Location.of(fspath(path), self.getStorageOptions())
        return self._fit_source(ParquetSource(SparkSession.active(), location))

    def _candidate(self, index: int, extra: dict[Param, Any]) -> Self:
        """Even equal maps get checkpoints of their own, as they run at once."""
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
        with Workspace() as workspace:
            trial = self._prepare(source, workspace, alone=True)
            with closing(ProgressBar(self.getVerbose(), self.getEpochs(), trial.rows)) as progress:
                trial.train(show=progress.receive)
                progress.finish(trial.history)
            return self._finish(trial)

    def _finish(self, trial: Fit) -> M:
        if not trial.has_ended:
            trial.train()
        model: Any = self._model_class._from_fit(self, trial.collect())
        return model

    def _prepare(self, source: Source, workspace: Workspace, alone: bool) -> Fit:
        """`alone` is false for one trial among many."""
        if self.getModel() is None:
            raise ConfigError(
                "model is required: a network, or a class or function that builds one."
            )
        framework, schema = load_framework(self._framework), source.schema
        features = schema.features(self, framework)
        model = framework.adopt(self.getModel())
        builder = NetworkBuilder(framework, model, self.getModelParams(), self.getSeed())
        selection = self._selection(schema, features, "data_summary" in builder.needs)
        config = framework.prepare(self._config(selection, source.spark), model)
        for name in ("loss", "optimizer", "lrScheduler", "metrics", "callbacks"):
            framework.pickler.dumps(self.getOrDefault(name), name)
        placement = Placement(
            workers=config.workers,
            device=config.device,
            interface=self.getNetworkInterface(),
            timeout=self.getTimeout(),
        )
        check_device(context.shares_machine(source.spark), framework, config)
        workspace.check(source.spark, placement, framework.packages)

        unused.warn_of_training_params(self, config, source.location, self._store(source.spark))

        def check_outputs(heads: tuple[Head, ...]) -> None:
            schema.check_free(column.name for column in output_columns(self, heads))
            unused.warn_of_output_params(self, heads)

        rehearsal = DryRun(
            builder=builder,
            features=features,
            selection=selection,
            config=config,
            task=self.getTask(),
        )
        fit = FitChecks(
            source=source,
            rehearsal=rehearsal,
            check_outputs=check_outputs,
            store=self._store(source.spark),
            placement=placement,
            recovery=Recovery.of(self, rehearsal, self._grid_point),
        )
        return fit.prepare(workspace, workspace.enter_context(closing(self._log(alone))))

    def _log(self, alone: bool) -> FitLogger:
        here = active_run()
        run = (here or self._inherited_run) if self.getLogToMlflow() else None
        values = self.extractParamMap().items()
        params = {p.name: value for p, value in values if not getattr(p, "is_secret", False)}
        return FitLogger(run, type(self).__name__, params, direct=alone and here is not None)

    def _selection(self, schema: Schema, features: Features, wants_moments: bool) -> Selection:
        if self.getValidationIndicatorCol() and self.getValidationFraction():
            raise ConfigError(
                "Both validationIndicatorCol and validationFraction are set. Set one to None."
            )
        names = self._either("labelCol", "labelCols")
        param = "labelCols" if self.isSet("labelCols") else "labelCol"
        labels = tuple(schema.column(name, param, f"y{i}") for i, name in enumerate(names))
        name, count = Counter(label.name for label in labels).most_common(1)[0]
        if count > 1:
            raise ConfigError(f"labelCols names {name!r} twice. Copy the column under a new name.")
        return Selection(
            features=features.columns,
            preprocess=features.preprocess,
            labels=labels,
            weight=schema.scalar(self.getWeightCol(), "weightCol", "weight"),
            indicator=schema.scalar(
                self.getValidationIndicatorCol(), "validationIndicatorCol", "held_out"
            ),
            validation_fraction=self.getValidationFraction(),
            drop_invalid=self.getHandleInvalid() != "error",
            seed=self.getSeed(),
            wants_moments=wants_moments,
            wants_digest=bool(self.getCheckpointPath()),
        )

    def _config(self, selection: Selection, spark: SparkSession) -> TrainConfig:
        loss, labels = self.getLoss(), len(selection.labels)
        losses = tuple(loss) if isinstance(loss, list | tuple) else (loss,) * labels
        if len(losses) != labels:
            raise ConfigError(
                f"loss has {len(losses)} entries, but there are {labels} labels. Give one loss for "
                "each entry of labelCols, or a single one for all."
            )
        patience, monitor = self.getEarlyStoppingPatience(), self.getEarlyStoppingMetric()
        if patience is not None and monitor.startswith("val_") and not selection.validates:
            raise ConfigError(
                f"earlyStoppingPatience is set and earlyStoppingMetric is {monitor!r}, but no rows "
                "are held out. Set validationFraction or validationIndicatorCol."
            )
        weights, limit = self.getLossWeights(), self.getMemoryLimit()
        return TrainConfig(
            losses=losses,
            loss_weights=tuple(weights) if weights else None,
            optimizer=self.getOptimizer(),
            optimizer_params=self.getOptimizerParams(),
            learning_rate=self.getLearningRate(),
            scheduler=self.getLrScheduler(),
            scheduler_params=self.getLrSchedulerParams(),
            metrics=self.getMetrics(),
            callbacks=self.getCallbacks(),
            epochs=self.getEpochs(),
            batch_size=self.getBatchSize(),
            accumulation_steps=self.getAccumulationSteps(),
            max_grad_norm=self.getMaxGradNorm(),
            shuffle=self.getShuffle(),
            seed=self.getSeed(),
            patience=patience,
            monitor=monitor,
            greater_is_better=self.getGreaterIsBetter(),
            threshold=self.getThreshold(),
            workers=self.getNumWorkers(),
            device=self.getDevice(),
            precision=self.getPrecision(),
            compile=self.getCompile(),
            gpu_fast_paths=context.gpu_fast_paths(spark),
            memory_limit=converters.to_bytes(limit) if limit else None,
            parallelism=self._parallelism(),
        )

    def _parallelism(self) -> Parallelism:
        return Parallelism()

    def _store(self, spark: SparkSession) -> Location | None:
        path = self.getStorePath() or context.setting(spark, "spark.dlml.storePath")
        return Location.of(path, self.getStorageOptions()) if path else None

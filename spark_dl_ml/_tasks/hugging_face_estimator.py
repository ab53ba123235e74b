"""The stage that fine-tunes a Hugging Face model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pyspark.sql import types

from spark_dl_ml._data import templates
from spark_dl_ml._data.profile import MOST_CLASSES
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.outputs import warn_if_set
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.params.groups import EpochParams, LabelParams, StepParams, TorchParams
from spark_dl_ml._tasks.base import TaskEstimator
from spark_dl_ml._tasks.by_name import Loaded, ModelByName, PretrainedParams, preprocess_for
from spark_dl_ml._tasks.hugging_face_model import HuggingFaceModel, HuggingFaceParams, head_of
from spark_dl_ml._tasks.pretrained import GENERATE, IMAGE, TAGS, TEXT, Pretrained
from spark_dl_ml._tasks.text_generator import GenerationParams, TextGenerator
from spark_dl_ml._torch.stages import TorchEstimator
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml.preprocess import Tokenize
from spark_dl_ml.preprocess._prompts import PromptsWithAnswers

__all__ = ["HuggingFaceEstimator"]

_RATE, _LORA_RATE = 5e-5, 5e-4
_HEAD_FACTOR = 20  # A new head has much further to go than the weights below it.
_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 3, 30, 150
_ROWS_FOR_ACCURACY = 1000  # With fewer, the held-out rows' accuracy is mostly chance.
_MOST_TAGS, _MOST_INDICES = 1000, 20
_ONLY_FOR_ANSWERS = [
    *GenerationParams._declared_params().keys() - PretrainedParams._declared_params()
]


def _lora(value: int | Mapping[str, Any]) -> int | dict[str, Any]:
    return to.keywords(value) if isinstance(value, Mapping) else to.whole(1)(value)


class _Tuner(TorchEstimator):
    """Sizes the fit to the table, once its rows are counted."""

    hugging_face_task: str
    processor: Any

    def _sized_for(self, config: TrainConfig, rows: int) -> TrainConfig:
        if not self.isSet(self.batchSize):
            size = 8 if rows < 1000 else 16 if rows < 10_000 else 32
            config = replace(config, batch_size=max(size, 4 * config.workers))
        if not self.isSet(self.epochs):
            enough = math.ceil(_LEAST_STEPS / config.steps_per_epoch(rows))
            config = replace(config, epochs=min(max(_EPOCHS, enough), _MOST_EPOCHS))
        is_open = not (self.isSet(self.earlyStoppingMetric) or self.getClassWeight())
        if is_open and "accuracy" in config.metrics and rows >= _ROWS_FOR_ACCURACY:
            config = replace(config, monitor="val_accuracy")
        log.info("%d epochs, %d rows a step (epochs, batchSize)", config.epochs, config.batch_size)
        return config


class HuggingFaceEstimator(
    stubs.HuggingFaceEstimator, TaskEstimator[Any], HuggingFaceParams, GenerationParams
):
    """Fine-tunes a Hugging Face model to classify texts or images, tag words, or write answers.

    It returns a `HuggingFaceModel` with a new head, or for answers a `TextGenerator`, from the
    epoch that did best on held-out rows. It needs no tuning.

    >>> tuner = HuggingFaceEstimator(model=name, featuresCol="text", labelCol="topic")
    >>> tuner.fit(df).transform(new).select("predictedLabel", "probability")
    """

    _trainer_class = _Tuner
    _model_class = HuggingFaceModel

    task = AutoParam(
        "As transformers names it. If unset, it follows from the model and the label's type.",
        to.one_of(TEXT, IMAGE, TAGS, GENERATE),
    )
    labelCol = AutoParam("A class, a number, an answer, or the words' tags.", to.text, "label")
    problemType = AutoParam(
        "'classification' or 'regression'. If unset, doubles are numbers to predict, unless they "
        "are the indices 0, 1, 2 and so on. All else is classes.",
        to.one_of("classification", "regression"),
    )
    lora = AutoParam(
        "Train only adapters of this rank, and the head. Or a dict for peft's LoraConfig.", _lora
    )
    epochs = AutoParam("Passes over the rows. If unset, 3, or more for a small table.", to.whole(1))
    batchSize = AutoParam("Rows per step, over all workers. If unset, 8 to 32.", to.whole(1))
    learningRate = AutoParam(
        "The rate at the schedule's peak. If unset, 5e-5, or with lora 5e-4.", to.number(0)
    )
    learningRateFactors = TorchParams.learningRateFactors.with_default(
        {}, "As for TorchEstimator. If unset, and without lora, the head's factor is 20."
    )
    validationFraction = AutoParam(
        "The chance that a row is held out, unless validationIndicatorCol is set. With 0, the "
        "last epoch is kept.",
        to.number(0, 1, closed=True),
        0.1,
    )
    earlyStoppingPatience = LabelParams.earlyStoppingPatience.with_default(
        None, "Stop after this many epochs without improvement. The best is kept in any case."
    )
    earlyStoppingMetric = LabelParams.earlyStoppingMetric.with_default(
        "val_loss", "What is best. If unset, 'val_accuracy' for the classes of 1,000 rows or more."
    )
    optimizer = StepParams.optimizer.with_default("adamw", "As for TorchEstimator.")
    lrScheduler = StepParams.lrScheduler.with_default("linear")
    warmup = StepParams.warmup.with_default(0.1)
    maxGradNorm = StepParams.maxGradNorm.with_default(1.0)
    optimizerParams = StepParams.optimizerParams
    accumulationSteps = StepParams.accumulationSteps
    metrics = StepParams.metrics
    greaterIsBetter = LabelParams.greaterIsBetter
    validationIndicatorCol = LabelParams.validationIndicatorCol
    weightCol = LabelParams.weightCol
    classWeight = LabelParams.classWeight
    stepsPerEpoch = EpochParams.stepsPerEpoch
    augment = EpochParams.augment
    shuffle = EpochParams.shuffle
    seed = EpochParams.seed
    callbacks = EpochParams.callbacks
    strategy = TorchParams.strategy
    activationCheckpointing = TorchParams.activationCheckpointing

    def _fit_params(self, source: Source) -> TorchEstimator:
        trainer: _Tuner = self._new_trainer("outputSchema", "validationFraction")
        pretrained, schema = self._pretrained, source.schema
        task = trainer.hugging_face_task = self.getTask() or self._task_for(pretrained, schema)
        self._check_template(schema)
        if task in (TAGS, GENERATE) and (self.getWeightCol() or self.getClassWeight()):
            raise ConfigError(f"task {task!r} takes no weightCol or classWeight. Repeat rows.")
        trainer.processor = pretrained.processor(task)
        if task == GENERATE:
            self._learn_answers(trainer, schema)
        else:
            warn_if_set(self, _ONLY_FOR_ANSWERS, f"for task {task!r}")
            names = [name for entry in trainer._feature_names() for name in entry]
            self._check_columns(task, names, schema, words=task == TAGS)
            (self._learn_tags if task == TAGS else self._learn_label)(trainer, source)
            self._use_template(trainer)
        self._choose_rates_and_rows(trainer, pretrained)
        return trainer

    def _task_for(self, pretrained: Pretrained, schema: Schema) -> str:
        if not schema.has(self.getLabelCol()) and pretrained.own_task == GENERATE:
            return GENERATE
        label = schema.type_of(self.getLabelCol(), "labelCol")
        if isinstance(label, types.ArrayType):
            return TAGS
        if label == types.StringType() and pretrained.own_task == GENERATE:
            raise ConfigError(
                f"model {pretrained.name!r} writes text, so the label may be a class or an answer. "
                f"Set task to {TEXT!r} or {GENERATE!r}."
            )
        return IMAGE if pretrained.takes_images else TEXT

    def _learn_label(self, trainer: _Tuner, source: Source) -> None:
        # This imports torch, which naming a stage must not.
        from spark_dl_ml.models import _fine_tuning

        task, problem = trainer.hugging_face_task, self.getProblemType() or self._problem_in(source)
        trainer._indexes_classes = has_classes = problem == "classification"
        build = _fine_tuning.classifier if has_classes else _fine_tuning.regressor
        trainer.setParams(
            model=partial(build, partial(self._pretrained.network, task), self.getLora()),
            preprocess=preprocess_for(task, trainer.processor),
            loss="cross_entropy" if has_classes else "mse",
            metrics=self.getMetrics() or ["accuracy"] * has_classes,
            task="classification" if has_classes else "regression",
        )

    def _problem_in(self, source: Source) -> str:
        name = self.getLabelCol()
        if not isinstance(source.schema.type_of(name, "labelCol"), types.FractionalType):
            return "classification"
        column = source.schema.column(name, "labelCol", "label")
        if column.num_classes:  # An indexer made it.
            return "classification"
        values = source.distinct(column, MOST_CLASSES)
        may_be_indices = 0 in values and values <= set(range(2 * len(values)))
        if not may_be_indices or len(values) > MOST_CLASSES:
            return "regression"
        if len(values) > _MOST_INDICES or max(values) >= len(values):
            raise DataError(
                f"Label column {name!r} holds whole numbers from 0 to {max(values):.0f}, which may "
                "be classes or counts. Set problemType to 'classification' or 'regression'."
            )
        return "classification"

    def _learn_tags(self, trainer: _Tuner, source: Source) -> None:
        from spark_dl_ml.models import _fine_tuning

        name = self.getLabelCol()
        if (kind := source.schema.type_of(name, "labelCol").simpleString()) != "array<string>":
            raise DataError(
                f"task {TAGS!r} takes a tag for each word, such as 'B-LOC', but labelCol names "
                f"column {name!r}, of type {kind}. Make it array<string>."
            )
        column = source.schema.for_preprocess(name, "labelCol", "label")
        if not 2 <= len(tags := sorted(source.distinct(column, _MOST_TAGS))) <= _MOST_TAGS:
            raise DataError(f"Label column {name!r} must have from 2 to {_MOST_TAGS:,} tags.")
        tokenize = Tokenize(trainer.processor, labels=name, tags=tags)
        load = partial(self._pretrained.network, TAGS)
        trainer.setParams(
            model=partial(_fine_tuning.classifier, load, self.getLora()),
            modelParams={"num_classes": len(tags)},
            preprocess=tokenize,
            loss="model",
            labelCol="",
            predictStep=tokenize.tagWords,
            outputSchema="array<string>",
        )

    def _learn_answers(self, trainer: _Tuner, schema: Schema) -> None:
        from spark_dl_ml.models import _fine_tuning

        pretrained, tokenizer, label = self._pretrained, trainer.processor, self.getLabelCol()
        warn_if_set(self, ["problemType"], f"for task {GENERATE!r}")
        if self.getFeaturesCols():
            raise ConfigError("A prompt is made of several columns by promptTemplate.")
        if self._is_conversation(schema) and not (label and self.isSet(self.labelCol)):
            label = ""
        elif schema.type_of(label, "labelCol") != types.StringType():
            raise DataError(f"labelCol names column {label!r}, but answers are strings. Cast it.")
        if label in templates.columns_of(self.getPromptTemplate() or ""):
            raise ConfigError(f"promptTemplate names {label!r}, which holds the answers.")
        prompts = self._prompts(Tokenize(tokenizer), tokenizer, schema)
        load, end = partial(pretrained.trained_network, GENERATE), pretrained.end_token(tokenizer)
        trainer.setParams(
            model=partial(_fine_tuning.language_model, load, self.getLora()),
            preprocess=PromptsWithAnswers.of(prompts, label, pretrained, end),
            loss="model",
            labelCol="",
        )
        self._use_template_columns(trainer)

    def _choose_rates_and_rows(self, trainer: _Tuner, pretrained: Pretrained) -> None:
        trainer.setLearningRate(self.getLearningRate() or (_LORA_RATE if self.getLora() else _RATE))
        has_new_head = trainer.hugging_face_task != GENERATE
        if has_new_head and not self.getLora() and not self.isSet(self.learningRateFactors):
            below = f"*{pretrained.base_name(trainer.hugging_face_task)}.*"
            trainer.setLearningRateFactors({"*": _HEAD_FACTOR, below: 1})
        trainer._setDefault(epochs=_EPOCHS, batchSize=8)
        if self.isSet(self.validationFraction) or not self.getValidationIndicatorCol():
            trainer.setValidationFraction(self.getValidationFraction() or None)
        holds_out = trainer.getValidationFraction() or self.getValidationIndicatorCol()
        if holds_out and self.getEarlyStoppingPatience() is None:
            trainer.setEarlyStoppingPatience(2**31)

    def _make_model(self, fit: Fit) -> ModelByName:
        from spark_dl_ml.models import _fine_tuning

        trainer = cast(_Tuner, fit.params)
        task, fitted = trainer.hugging_face_task, trainer._make_model(fit)
        model: ModelByName
        if task == GENERATE:
            model = self._new_model(TextGenerator, "seed")
            network, head = _fine_tuning.with_frozen_as_stored(fitted.getModel()), None
        else:
            model = self._new_model(HuggingFaceModel)._set(task=task)
            names = trainer.getPreprocess().tags if task == TAGS else fitted._heads[0].class_names
            network = _fine_tuning.merged(fitted.getModel(), names)
            head = None if task == TAGS else head_of(network.config)
            head = head and replace(head, class_values=fitted._heads[0].class_values)
        loaded = model._by_source[model._source] = Loaded.of(task, network, trainer.processor, head)
        for name in ("history", "_logged", "_fields"):
            setattr(loaded.model, name, getattr(fitted, name))
        return model

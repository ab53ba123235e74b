"""For each Param of each stage, changes that a user must be able to tell from no change.

Several rows for one Param set it beside each Param that could shadow it. Where the right result
can be computed, a row `gives` it.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import spark_dl_ml.horovod as hvd
from spark_dl_ml import Callback
from tests.dataframes import blobs, softmax

X, Y = blobs()
ODD = np.arange(60) % 2
COLUMNS = {"features": X, "other": -X, "holes": np.where(X > 4, np.nan, X), "label": Y}
COLUMNS |= {"odd": ODD, "contrary": (Y + ODD) % 3, "skewed": Y * ODD}


@dataclass
class Change:
    """To `value`, from the default or from the value in `beside`. The result changes."""

    value: Any
    beside: dict[str, Any] = field(default_factory=dict)
    gives: Callable[[], dict[str, Any]] = dict
    """Computes the right values of output columns, and of entries of the history."""


class Refused(Change):
    """An error names the Param."""


class Warned(Change):
    """A warning names the Param."""


CLASSES = {"task": "classification"}
HELD_OUT = {"validationIndicatorCol": "odd"}
# The held-out rows have other labels, so training makes their loss worse.
WORSENING = HELD_OUT | {"labelCol": "contrary", "epochs": 4, "learningRate": 0.1}
TWO = {"numWorkers": 2}
RATE = 0.1
HALVES = np.split(np.arange(60), 2)
"""The batches of an epoch that is not shuffled."""


def doubled(columns):
    return 2 * np.asarray(columns["features"])


def twice(model, x):
    return 2 * model(x)


def by_sgd(kit, network, x=X, y=Y, batches=HALVES * 2, rates=None, weight=None, **how):
    """Train a linear classifier in NumPy, and return its scores for `x`.

    `how` may have `momentum`, `clip`, `augment`, and a `factor` for each row's loss.
    """
    bias, *rows = kit.predict(network, np.eye(5, 4, -1, dtype=np.float32)).astype(float)
    matrix, velocity = np.vstack([rows - bias, bias]), 0
    factor = np.ones(len(x)) * how.get("factor", 1)
    inputs = np.c_[how.get("augment", np.asarray)(x), np.ones(len(x))]
    for batch, rate in zip(batches, rates or [RATE] * len(batches), strict=True):
        each = np.ones(len(batch)) if weight is None else weight[batch]
        share = each / each.sum() * kit.mean_of_weighted(np.ones(len(batch)), each) * factor[batch]
        errors = softmax(inputs[batch] @ matrix) - np.eye(3)[y[batch].astype(int)]
        gradient = inputs[batch].T @ (errors * share[:, None])
        gradient *= min(1, how.get("clip", np.inf) / np.linalg.norm(gradient))
        velocity = how.get("momentum", 0) * velocity + gradient
        matrix = matrix - rate * velocity
    return np.c_[x, np.ones(len(x))] @ matrix


def scores(kit, *sizes, x=X):
    return kit.predict(kit.mlp(*sizes), x)


def of_output_params(kit):
    binary = {"model": kit.mlp(4, 2)} | CLASSES
    regression = {"model": kit.mlp(4, 1), "task": "regression"}
    known = CLASSES | {"inputShapes": [[4]]}
    return {
        "predictionCol": [Change("p", {}, lambda: {"p": scores(kit, 4, 3)}), Change("")],
        "probabilityCol": [
            Change("p", CLASSES, lambda: {"p": softmax(scores(kit, 4, 3))}),
            Warned("p", regression),
        ],
        "rawPredictionCol": [
            Change("p", CLASSES, lambda: {"p": scores(kit, 4, 3)}),
            Warned("p", regression),
        ],
        "predictedLabelCol": [
            Change("p", known, lambda: {"p": scores(kit, 4, 3).argmax(1)}),
            Warned("p", regression),
        ],
        "threshold": [
            Change(0.01, binary, lambda: {"prediction": softmax(scores(kit, 4, 2))[:, 1] > 0.01}),
            Warned(0.9, CLASSES),
            Warned(0.9, regression),
        ],
        "thresholds": [
            Change(
                [0.01, 1, 1],
                CLASSES,
                lambda: {"prediction": (softmax(scores(kit, 4, 3)) / [0.01, 1, 1]).argmax(1)},
            ),
            Refused([0.5, 0.5], binary | {"threshold": 0.2}),
            Warned([1], regression),
        ],
        "handleInvalid": [Refused("error", {"featuresCol": "holes", "handleInvalid": "keep"})],
        "errorCol": [Change("why", {"handleInvalid": "keep"}), Warned("why")],
        # Its effect needs Spark, and is in test_as_mllib.py.
        "labelIndexCol": [Warned("index", regression)],
    }


def of_ensembles(kit):
    rows = of_output_params(kit)
    # An ensemble's raw prediction is the mean of its members' probabilities.
    return rows | {"rawPredictionCol": rows["probabilityCol"]}


def of_models(kit):
    def predicts(x, then=np.asarray):
        return lambda: {"prediction": then(scores(kit, 4, 3, x=x))}

    network, layer, first = kit.with_a_named_layer()
    centring = kit.linear_then(4, 3, lambda ops, x: x - ops.mean(x, 0))
    return of_output_params(kit) | {
        "featuresCol": [
            Change("other", {}, predicts(-X)),
            Refused("other", {"featuresCols": ["features"]}),
        ],
        "featuresCols": [
            Change(["other"], {}, predicts(-X)),
            Refused(["other"], {"featuresCol": "features"}),
        ],
        "inputShapes": [Refused([[5]]), Refused([[5]], {"preprocess": doubled})],
        "inputTypes": [Refused(["int64"]), Refused(["int64"], {"preprocess": doubled})],
        "preprocess": [Change(doubled, {}, predicts(2 * X))],
        "task": [
            Change("multilabel", {}, lambda: {"probability": 1 / (1 + np.exp(-scores(kit, 4, 3)))}),
            Warned("multilabel", {"predictStep": twice}),
        ],
        "predictStep": [Change(twice, {}, predicts(X, lambda z: 2 * z))],
        "outputSchema": [
            Refused("string"),
            Refused("string", {"predictStep": twice, "inputShapes": [[4]]}),
        ],
        "device": [Refused("cuda")],
        "precision": [
            Change("bf16", {"model": kit.mlp(4, 8, 3)}),
            # Keras's last layer stays float32.
            (Warned if kit.NAME == "keras" else Change)("bf16", {"model": kit.mlp(4, 3)}),
            Refused("bf16", {"model": kit.in_float64()}),
        ],
        "outputLayer": [
            Change(layer, {"model": network}, lambda: {"prediction": kit.predict(first, X)}),
            Refused(layer, {"model": network, "predictStep": twice}),
        ],
        "inferenceBatchSize": [Change(7, {"model": centring})],
    }


def of_estimators(kit, folder):
    def stop_if_staged(**_):
        return any(folder.glob("place/*"))

    def die_once(**_):
        if not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def dawdle(rank, **_):
        time.sleep(3 * rank)

    def build(width=8):
        return kit.mlp(4, width, 3, seed=None)

    def as_in_numpy(value, beside=None, **how):
        """A change to plain SGD, whose result is that of `by_sgd(**how)`."""
        plain = {"model": linear, "optimizer": "sgd", "learningRate": RATE, "shuffle": False}
        beside = plain | CLASSES | (beside or {})
        return Change(value, beside, lambda: {"rawPrediction": by_sgd(kit, linear, **how)})

    def epochs(count):
        return lambda: {"epoch": range(1, count + 1)}

    linear, by_class = kit.mlp(4, 3), np.array([1.0, 2.0, 3.0])
    cosine = [RATE * (1 + np.cos(np.pi * step / 4)) / 2 for step in range(4)]
    skewed = COLUMNS["skewed"]
    balanced = (20 / np.bincount(skewed.astype(int)))[skewed.astype(int)]
    regression = {"model": kit.mlp(4, 1), "loss": "mse"}
    binary = {"model": kit.mlp(4, 2), "labelCol": "odd"}
    two_labels = {"model": kit.two_heads(), "labelCols": ["label", "odd"]}
    instance, rate = {"optimizer": kit.sgd(0.5)}, kit.RATE_ARGUMENT
    watching = {"callbacks": [kit.after_epoch(stop_if_staged)]}
    patient = WORSENING | {"earlyStoppingPatience": 1}
    # What a Model gives for these is known only for a network that is not trained.
    of_scoring = {
        name: [replace(each, gives=dict) for each in rows] for name, rows in of_models(kit).items()
    }
    return of_scoring | {
        "model": [as_in_numpy(linear, {"model": kit.mlp(4, 8, 3)})],
        "featuresCol": [as_in_numpy("other", x=-X), *of_scoring["featuresCol"][1:]],
        "featuresCols": [as_in_numpy(["other"], x=-X), *of_scoring["featuresCols"][1:]],
        "preprocess": [as_in_numpy(doubled, x=2 * X)],
        "modelParams": [Change({"width": 3}, {"model": build}), Refused({"width": 3})],
        "loss": [
            as_in_numpy(kit.class_weighted(by_class.tolist()), factor=by_class[Y.astype(int)])
        ],
        "lossWeights": [
            as_in_numpy([2], factor=2),
            Change([1, 3], two_labels | {"loss": ["classes", "mse"]}),
        ],
        "optimizer": [
            as_in_numpy("sgd", {"optimizer": "adam"}),
            as_in_numpy(kit.sgd(0.9), instance, momentum=0.9),
        ],
        "optimizerParams": [
            as_in_numpy({"momentum": 0.9}, momentum=0.9),
            as_in_numpy({"momentum": 0.9}, instance, momentum=0.9),
            Warned({rate: 0.5}, {"learningRate": 0.1}),
        ],
        "learningRate": [
            as_in_numpy(0.3, rates=[0.3] * 4),
            as_in_numpy(0.3, instance | {"learningRate": None}, rates=[0.3] * 4, momentum=0.5),
            Change(0.3, {"optimizerParams": {rate: 0.5}}),
            as_in_numpy(0.3, {"lrScheduler": "cosine"}, rates=[3 * each for each in cosine]),
            as_in_numpy(0.3, {"lrScheduler": "plateau"}, rates=[0.3] * 4),
            Change(0.3, {"lrScheduler": "one_cycle"}),
        ],
        "lrScheduler": [as_in_numpy("cosine", rates=cosine), Change("cosine", instance)],
        "lrSchedulerParams": [
            Change(kit.ALWAYS_ON_A_PLATEAU, {"lrScheduler": "plateau", "epochs": 3}),
            Refused(kit.ALWAYS_ON_A_PLATEAU),
        ],
        "warmup": [
            as_in_numpy(2, rates=[0, RATE / 2, RATE, RATE]),
            as_in_numpy(0.5, {"lrScheduler": "cosine"}, rates=[0, RATE / 2, RATE, RATE / 2]),
            Change(2, instance),
        ],
        "stepsPerEpoch": [as_in_numpy(1, batches=HALVES)],
        "augment": [
            as_in_numpy(abs, augment=abs),
            as_in_numpy(abs, {"preprocess": doubled}, x=2 * X, augment=abs),
        ],
        "classWeight": [
            as_in_numpy({0: 2}, weight=np.where(Y == 0, 2, 1)),
            as_in_numpy("balanced", {"labelCol": "skewed"}, y=skewed, weight=balanced),
            Refused({0: 2}, regression),
        ],
        "metrics": [
            Change(
                ["accuracy"],
                {"model": linear, "learningRate": 0},
                lambda: {"accuracy": [np.mean(kit.predict(linear, X).argmax(1) == Y)] * 2},
            )
        ],
        "callbacks": [Change([kit.after_epoch(lambda **_: True)], {}, epochs(1))],
        "epochs": [as_in_numpy(3, batches=HALVES * 3)],
        "batchSize": [as_in_numpy(20, batches=np.split(np.arange(60), 3) * 2)],
        "accumulationSteps": [Change(2, {"model": kit.mlp(4, 8, 3, batch_norm=True)})],
        "maxGradNorm": [
            as_in_numpy(0.01, clip=0.01),
            as_in_numpy(0.01, instance, clip=0.01, momentum=0.5),
        ],
        "compile": [Refused("cuda_graph")],
        "shuffle": [as_in_numpy(False, {"shuffle": True})],
        "seed": [
            Change(1),
            Change(1, {"shuffle": False, "model": build}),
            Change(1, {"shuffle": False, "model": kit.mlp(4, 8, 3, dropout=0.5)}),
            Change(1, {"shuffle": False, "validationFraction": 0.5}),
        ],
        "labelCol": [as_in_numpy("odd", y=ODD), Refused("odd", {"labelCols": ["label"]})],
        "labelCols": [as_in_numpy(["odd"], y=ODD), Refused(["odd"], {"labelCol": "label"})],
        "weightCol": [
            as_in_numpy("odd", weight=ODD),
            Change("odd", {"loss": kit.class_weighted([1.0, 2.0, 3.0])}),
        ],
        "validationIndicatorCol": [
            as_in_numpy("odd", batches=[np.arange(0, 60, 2)] * 2),
            Refused("odd", {"validationFraction": 0.5}),
        ],
        "validationFraction": [Change(0.5), Refused(0.5, HELD_OUT)],
        "earlyStoppingPatience": [Change(1, WORSENING), Refused(1)],
        "earlyStoppingMetric": [Change("loss", patient, epochs(4)), Warned("loss", WORSENING)],
        "greaterIsBetter": [Change(True, patient), Warned(True, WORSENING)],
        "probabilityCol": [Change("p"), Warned("p", regression)],
        "predictedLabelCol": [Change("p"), Warned("p", regression)],
        "rawPredictionCol": [Change("p"), Warned("p", regression)],
        "thresholds": [Change([0.01, 1, 1]), Refused([1, 1]), Warned([1], regression)],
        "labelIndexCol": [Warned("index", regression)],
        "threshold": [Change(0.01, binary), Warned(0.9), Warned(0.9, regression)],
        "task": [Change("raw")],
        "numWorkers": [Change(2)],
        "coresPerWorker": [Refused(3)],
        "networkInterface": [Warned("eth0")],
        "storePath": [Change(folder / "place", watching)],
        "storageOptions": [Warned({"key": "k"}), Warned({"key": "k"}, {"storePath": folder})],
        "dataBackend": [Refused("petastorm")],
        "memoryLimit": [Change("1k")],
        "logToMlflow": [Change(False)],
        "verbose": [Change(1), Change(2, {"verbose": 1})],
        "checkpointPath": [Change(folder / "place" / "checkpoints", watching)],
        "forceResume": [Warned(True)],
        "maxRestarts": [Refused(0, {"callbacks": [kit.after_epoch(die_once)]})],
        "timeout": [Refused(2, TWO | {"maxRestarts": 0, "callbacks": [kit.before_step(dawdle)]})],
    }


def of_torch_estimators(kit):
    import torch

    class Inspect(Callback):
        """Notes the values that the rank holds, and how often a layer runs."""

        calls = 0

        def onTrainBegin(self, state):
            state.model[0][0].register_forward_pre_hook(self.count)

        def count(self, *_):
            self.calls += 1

        def onEpochEnd(self, state):
            moments = getattr(state.optimizer, "optim", state.optimizer).state.values()
            held = [*state.model.parameters(), *(each["exp_avg"] for each in moments)]
            size = sum(getattr(each, "_local_tensor", each).numel() for each in held)
            state.history[-1] |= {"held": size, "calls": self.calls}

    def squared(model, batch):
        return model(batch[0]).square().mean()

    def build():
        return torch.nn.Sequential(kit.mlp(4, 32, 32), kit.mlp(32, 32, 3))

    one, plan = {"model": build, "callbacks": [Inspect()]}, {"0.0": "colwise", "0.2": "rowwise"}
    two, split = one | TWO, one | TWO | {"tensorParallel": plan}
    own_rates = {"lrScheduler": "one_cycle", "lrSchedulerParams": {"max_lr": 0.1}}
    return {
        "trainStep": [
            Refused(squared),
            Change(squared, {"loss": None, "trainStep": lambda m, b: m(b[0]).sum()}),
        ],
        "learningRateFactors": [
            Change({"0.*": 0.1}),
            Change({"0.*": 0}, two | {"strategy": "zero1"}),
            Warned({"0.*": 0.1}, own_rates),
        ],
        "strategy": [
            Change("zero1", two),
            Warned("zero1", one),
            Refused("zero1", split),
            Change("pipeline", two | {"accumulationSteps": 2}),
        ],
        "cpuOffload": [Warned(True, two | {"strategy": "fsdp"}), Refused(True)],
        "activationCheckpointing": [Change(True, one), Change(True, two | {"strategy": "zero1"})],
        "tensorParallel": [Change(plan, two), Warned(plan, one)],
        "tensorParallelSize": [Change(1, split), Refused(2, two)],
        "gradientCompression": [
            Change("bf16", two),
            Change("bf16", two | {"strategy": "zero1"}),
            Warned("bf16", one),
            Refused("bf16", split),
        ],
    }


def of_keras_estimators(kit):
    plain, weighted = (kit.class_weighted(each) for each in ([1.0] * 3, [1.0, 2.0, 3.0]))
    mine = {"loss": "mine", "customObjects": {"mine": plain}}
    return {"customObjects": [Change({"mine": weighted}, mine)]}


def of_lightning_estimators():
    """Of the Params that its trainer reads. The driver and the loader have the others."""
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    from tests.torch.lightning.modules import Classifier

    patient = HELD_OUT | {"labelCol": "contrary", "epochs": 6}
    return {
        "epochs": [Change(3, {}, lambda: {"epoch": [1, 2, 3]})],
        "batchSize": [Change(20)],
        "stepsPerEpoch": [Change(1, {}, lambda: {"rows": [30, 30]})],
        "augment": [Change(abs)],
        "shuffle": [Change(False)],
        "numWorkers": [Change(2)],
        "trainerParams": [Change({"gradient_clip_val": 0.01}), Refused({"devices": 2})],
        "callbacks": [Change([GradientAccumulationScheduler({0: 2})])],
        "precision": [Change("bf16"), Refused("fp16")],
        "seed": [Change(1, {"shuffle": False, "model": Classifier(dropout=0.5)})],
        "earlyStoppingPatience": [Change(0, patient)],
    }


def of_text_generators():
    sampling = {"generateParams": {"do_sample": True}}
    return {
        "featuresCol": [Change("other")],
        "predictionCol": [Change("p")],
        "maxNewTokens": [Change(3)],
        "generateParams": [
            Change({"min_new_tokens": 2, "suppress_tokens": [*range(50000)]}),
            Refused({"max_length": 9}),
        ],
        "seed": [Change(1, sampling)],
        "handleInvalid": [Refused("error", {"featuresCol": "holes", "handleInvalid": "keep"})],
        "errorCol": [Change("why", {"handleInvalid": "keep"})],
        "device": [Refused("cuda")],
        "promptTemplate": [Change("So: {other}")],
        "systemPrompt": [Refused("Be brief.")],
        "chat": [Refused(True)],
        "choices": [Change(["yes", "no"], {"maxNewTokens": 9})],
        "outputSchema": [Change("int", {"handleInvalid": "keep"})],
        "finishReasonCol": [Change("why")],
    }


def of_searches(net, grid):
    return {
        "estimator": [Change(net.copy({net.seed: 1}))],
        "estimatorParamMaps": [Change(grid[:2])],
        "metric": [Change("loss")],
        "greaterIsBetter": [Change(True)],
        "minEpochs": [Change(2)],
        "reductionFactor": [Change(1.5)],
    }


def of_horovod_estimators(kit, folder):
    """Those that are not here are warned of, whatever their value."""
    store = hvd.Store.create(str(folder))
    two_labels = {"label_cols": ["label", "odd"]}
    shared = {
        "num_proc": [Change(2), Refused(2, {"backend": hvd.SparkBackend(1), "num_proc": None})],
        "backend": [Change(hvd.SparkBackend(1), {"num_proc": None}), Refused(hvd.SparkBackend(1))],
        "store": [Change(store)],
        "model": [Change(kit.mlp(4, 2))],
        "optimizer": [Change(kit.sgd(0.9))],
        "loss": [Change(kit.class_weighted([1.0]))],
        "loss_weights": [Change([2]), Change([1, 2], two_labels)],
        "metrics": [Change([[kit.class_weighted([1.0])]])],
        "callbacks": [Change([kit.after_epoch(print)])],
        "feature_cols": [Change(["other"])],
        "label_cols": [Change(["odd"])],
        "sample_weight_col": [Change("odd")],
        "validation": [Change(0.5), Change("odd")],
        "batch_size": [Change(3)],
        "epochs": [Change(2)],
        "backward_passes_per_step": [Change(2)],
        "shuffle": [Change(False)],
        "random_seed": [Change(1)],
        "run_id": [Change("other", {"store": store})],
        "use_gpu": [Change(False)],
        "verbose": [Change(2)],
        "gradient_compression": [Change(hvd.Compression.fp16), Warned("another")],
        "train_steps_per_epoch": [Change(2)],
        "validation_steps_per_epoch": [Change(2)],
        "transformation_fn": [Change(print)],
        "transformation_edit_fields": [
            Change([("label", "int8", (), False)]),
            Warned([("x", "int8", (), False)]),
        ],
        "transformation_removed_fields": [Change(["odd"])],
        "label_shapes": [Change([[-1, 1]])],
    }
    if kit.NAME == "torch":
        return shared | {
            "input_shapes": [Change([[2, 2]])],
            "loss_constructors": [Refused([kit.nn.L1Loss])],
            "train_minibatch_fn": [Change(print)],
        }
    return shared | {
        "custom_objects": [Change({"mine": print})],
        "checkpoint_callback": [Change(hvd.BestModelCheckpoint())],
    }


def of_horovod_models(kit):
    """Of the Params that score. The others record the fit, for their getters."""
    first_values = kit.scale(4)
    first_values.forward = lambda x: x[:, 0]
    return {
        "feature_columns": [Change(["other"])],
        "label_columns": [Change(["odd"])],
        "outputCols": [Change(["p"])],
        "input_shapes": [Change([[-1, 2, 2]], {"model": first_values})],
    }

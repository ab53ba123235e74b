"""For each Param of each stage, changes that a user must be able to tell from no change.

Several rows for one Param set it beside each Param that could shadow it.
"""

import os
import signal
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import spark_dl_ml.horovod as hvd
from spark_dl_ml import Callback


@dataclass
class Change:
    """To `value`, from the default or from the value in `beside`. The result changes."""

    value: Any
    beside: dict[str, Any] = field(default_factory=dict)


class Refused(Change):
    """An error names the Param."""


class Warned(Change):
    """A warning names the Param."""


CLASSES = {"task": "classification"}
HELD_OUT = {"validationIndicatorCol": "odd"}
# The held-out rows have other labels, so training makes their loss worse.
WORSENING = HELD_OUT | {"labelCol": "contrary", "epochs": 4, "learningRate": 0.1}
TWO = {"numWorkers": 2}


def doubled(columns):
    return 2 * np.asarray(columns["features"])


def twice(model, x):
    return 2 * model(x)


def of_output_params(kit):
    binary = {"model": kit.mlp(4, 2)} | CLASSES
    regression = {"model": kit.mlp(4, 1), "task": "regression"}
    return {
        "predictionCol": [Change("p"), Change("")],
        "probabilityCol": [Change("p", CLASSES), Warned("p", regression)],
        "rawPredictionCol": [Change("p", CLASSES), Warned("p", regression)],
        "threshold": [Change(0.01, binary), Warned(0.9, CLASSES), Warned(0.9, regression)],
        "thresholds": [
            Change([0.01, 1, 1], CLASSES),
            Refused([0.5, 0.5], binary | {"threshold": 0.2}),
            Warned([1], regression),
        ],
        "handleInvalid": [Refused("error", {"featuresCol": "holes", "handleInvalid": "keep"})],
        "errorCol": [Change("why", {"handleInvalid": "keep"}), Warned("why")],
        # Its effect needs Spark, and is in test_as_mllib.py.
        "labelIndexCol": [Warned("index", regression)],
    }


def of_models(kit):
    network, layer, _ = kit.with_a_named_layer()
    centring = kit.linear_then(4, 3, lambda ops, x: x - ops.mean(x, 0))
    return of_output_params(kit) | {
        "featuresCol": [Change("other"), Refused("other", {"featuresCols": ["features"]})],
        "featuresCols": [Change(["other"]), Refused(["other"], {"featuresCol": "features"})],
        "inputShapes": [Refused([[5]]), Refused([[5]], {"preprocess": doubled})],
        "inputTypes": [Refused(["int64"]), Refused(["int64"], {"preprocess": doubled})],
        "preprocess": [Change(doubled)],
        "task": [Change("multilabel"), Warned("multilabel", {"predictStep": twice})],
        "predictStep": [Change(twice)],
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
            Change(layer, {"model": network}),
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

    regression = {"model": kit.mlp(4, 1), "loss": "mse"}
    binary = {"model": kit.mlp(4, 2), "labelCol": "odd"}
    two_labels = {"model": kit.two_heads(), "labelCols": ["label", "odd"]}
    instance, rate = {"optimizer": kit.sgd(0.5)}, kit.RATE_ARGUMENT
    watching = {"callbacks": [kit.after_epoch(stop_if_staged)]}
    patient = WORSENING | {"earlyStoppingPatience": 1}
    return of_models(kit) | {
        "model": [Change(kit.mlp(4, 3))],
        "modelParams": [Change({"width": 3}, {"model": build}), Refused({"width": 3})],
        "loss": [Change(kit.class_weighted([1.0, 2.0, 3.0]))],
        "lossWeights": [Change([2]), Change([1, 3], two_labels | {"loss": ["classes", "mse"]})],
        "optimizer": [Change("sgd"), Change(kit.sgd(0.9), instance)],
        "optimizerParams": [
            Change({"momentum": 0.9}, {"optimizer": "sgd"}),
            Change({"momentum": 0.9}, instance),
            Warned({rate: 0.5}, {"learningRate": 0.1}),
        ],
        "learningRate": [
            *(Change(0.3, each) for each in ({}, instance, {"optimizerParams": {rate: 0.5}})),
            *(Change(0.3, {"lrScheduler": each}) for each in ("cosine", "one_cycle", "plateau")),
        ],
        "lrScheduler": [Change("cosine"), Change("cosine", instance)],
        "lrSchedulerParams": [
            Change(kit.ALWAYS_ON_A_PLATEAU, {"lrScheduler": "plateau", "epochs": 3}),
            Refused(kit.ALWAYS_ON_A_PLATEAU),
        ],
        "warmup": [Change(2), Change(0.5, {"lrScheduler": "cosine"}), Change(2, instance)],
        "stepsPerEpoch": [Change(1)],
        "augment": [Change(abs), Change(abs, {"preprocess": doubled})],
        "classWeight": [
            Change({0: 2}),
            Change("balanced", {"labelCol": "skewed"}),
            Refused({0: 2}, regression),
        ],
        "metrics": [Change(["accuracy"])],
        "callbacks": [Change([kit.after_epoch(lambda **_: True)])],
        "epochs": [Change(3)],
        "batchSize": [Change(20)],
        "accumulationSteps": [Change(2, {"model": kit.mlp(4, 8, 3, batch_norm=True)})],
        "maxGradNorm": [Change(0.01, {"optimizer": "sgd"}), Change(0.01, instance)],
        "compile": [Refused("cuda_graph")],
        "shuffle": [Change(False)],
        "seed": [
            Change(1),
            Change(1, {"shuffle": False, "model": build}),
            Change(1, {"shuffle": False, "model": kit.mlp(4, 8, 3, dropout=0.5)}),
            Change(1, {"shuffle": False, "validationFraction": 0.5}),
        ],
        "labelCol": [Change("odd"), Refused("odd", {"labelCols": ["label"]})],
        "labelCols": [Change(["odd"]), Refused(["odd"], {"labelCol": "label"})],
        "weightCol": [Change("odd"), Change("odd", {"loss": kit.class_weighted([1.0, 2.0, 3.0])})],
        "validationIndicatorCol": [Change("odd"), Refused("odd", {"validationFraction": 0.5})],
        "validationFraction": [Change(0.5), Refused(0.5, HELD_OUT)],
        "earlyStoppingPatience": [Change(1, WORSENING), Refused(1)],
        "earlyStoppingMetric": [Change("loss", patient), Warned("loss", WORSENING)],
        "greaterIsBetter": [Change(True, patient), Warned(True, WORSENING)],
        "probabilityCol": [Change("p"), Warned("p", regression)],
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


def of_lightning_estimators(kit, folder):
    """Of the Params that its trainer reads. The driver and the loader have the others."""
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    from tests.torch.lightning.modules import Classifier

    shared = of_estimators(kit, folder)
    names = ("epochs", "batchSize", "stepsPerEpoch", "augment", "shuffle", "numWorkers")
    patient = HELD_OUT | {"labelCol": "contrary", "epochs": 6}
    return {name: shared[name][:1] for name in names} | {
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

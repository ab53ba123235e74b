"""What a step computes, against plain `model.fit`."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn import metrics

from spark_dl_ml import ConfigError, KerasEstimator, KerasModel, TrainingError
from spark_dl_ml._train.trainer import BOOKKEEPING
from tests.dataframes import assert_same_weights, blobs, softmax, values
from tests.kits.keras_kit import LOSSES, mlp, predict, two_heads, weights, with_memory_for
from tests.tables import table

pytestmark = [pytest.mark.keras, pytest.mark.any_backend]

X, Y = blobs(41)
W = np.linspace(0.1, 3, 41)
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def fit(rows, network, **params):
    return KerasEstimator(model=network, **{"epochs": 3, "verbose": 0} | params).fit(rows)


def assert_same_history(model, plain, names):
    for name in names:
        assert [each[name] for each in model.history] == pytest.approx(plain[name], abs=1e-5)


@pytest.fixture(scope="module")
def rows():
    return table([40, 0, 1], features=X, label=Y, w=W, size=X[:, 0])


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_compiled_model_with_regularizers_and_clipping_equals_plain_fit(rows, workers):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    network = keras.Sequential([keras.Input((4,)), hidden, layers.Dense(3, "softmax")])
    optimizer = keras.optimizers.AdamW(0.05, weight_decay=0.5, global_clipnorm=0.2, use_ema=True)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    network.compile(
        optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], weighted_metrics=["acc"]
    )
    model = fit(rows, network, weightCol="w", numWorkers=workers)
    plain = network.fit(X, Y, 41, 3, sample_weight=W, verbose=0).history
    assert_same_weights(weights(model.getModel()), weights(network))
    assert_same_history(model, plain, ["loss", "accuracy", "acc"])


def test_masked_sequences_count_by_position_across_workers():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 9, (7, 6)) * (np.arange(6) < np.array([[6, 1, 5, 2, 6, 1, 3]]).T)
    tags = np.where(tokens == 4, -1, tokens % 3)
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(9, 4, mask_zero=True)
    network = keras.Sequential([keras.Input((6,), dtype="int32"), embedding, layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    network.compile(keras.optimizers.SGD(0.5), loss)
    counted = (tokens > 0) & (tags >= 0)
    accuracy = (predict(network, tokens).argmax(2) == tags)[counted].mean()
    rows = table(features=tokens, label=tags)
    model = fit(rows, network, numWorkers=2, accumulationSteps=2, metrics=["accuracy"])
    network.fit(tokens, tags, 7, 3, verbose=0)
    assert_same_weights(weights(model.getModel()), weights(network))
    assert model.history[0]["accuracy"] == pytest.approx(accuracy)


class OwnStep(keras.Model):
    """As Keras's guides write one, with a second optimizer and a figure that no metric keeps."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body, self.head = layers.Dense(5, "tanh"), layers.Dense(1)
        self.head_optimizer = keras.optimizers.SGD(0.3)
        self.error = keras.metrics.MeanAbsoluteError(name="error")

    def call(self, x):
        return self.head(self.body(x))

    def train_step(self, data):
        x, y = data
        variables = self.body.trainable_weights + self.head.trainable_weights
        if ON_TENSORFLOW:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = ops.mean((self(x) - y) ** 2)
            gradients = tape.gradient(loss, variables)
        else:
            import torch

            loss = ops.mean((self(x) - y) ** 2)
            gradients = torch.autograd.grad(loss, [each.value for each in variables])
        self.error.update_state(y, self(x))
        self.optimizer.apply_gradients(zip(gradients[:2], variables[:2], strict=True))
        self.head_optimizer.apply(gradients[2:], variables[2:])
        return {"loss": loss, "error": self.error.result()}


def test_fp16_is_refused_for_a_train_step_that_does_not_scale_its_loss(rows):
    with pytest.raises(ConfigError, match="does not scale its loss.*scale_loss"):
        fit(rows, OwnStep, labelCol="size", task="regression", precision="fp16")


def test_a_custom_train_step_with_two_optimizers_equals_plain_fit(rows):
    keras.utils.set_random_seed(0)
    network = OwnStep()
    network(X)
    network.compile(keras.optimizers.SGD(0.1))
    model = fit(rows, network, labelCol="size", numWorkers=2, task="regression")
    assert model.history[0]["loss"] == pytest.approx(((predict(network, X) - X[:, :1]) ** 2).mean())
    plain = network.fit(X, X[:, :1], 41, 3, verbose=0).history
    assert_same_weights(weights(model.getModel()), weights(network))
    assert_same_history(model, plain, ["error"])


def test_workers_end_with_the_same_batch_norm_statistics_and_seeds_of_their_own(rows, tmp_path):
    class Note(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            mask = ops.convert_to_numpy(self.model.layers[3](ops.ones((1, 64)), training=True))
            np.savez(tmp_path / str(self.params["rank"]), mask, *weights(self.model))

    network = mlp(4, 8, 3, batch_norm=True, dropout=0.5)
    params = {"loss": LOSSES["classes"], "batchSize": 40, "learningRate": 0.0, "epochs": 1}
    trained = weights(
        fit(rows, network, numWorkers=2, shuffle=False, callbacks=[Note()], **params).getModel()
    )
    (mask, *first), (other, *second) = (np.load(tmp_path / f"{r}.npz").values() for r in range(2))
    assert_same_weights(first, trained, 0)
    assert_same_weights(second, trained, 0)
    assert (mask != other).any()
    # Rank 1 has no row for the last step, and its stand-in row leaves no trace.
    hidden = X @ trained[0] + trained[1]
    means = [0.09 * hidden[:40:2].mean(0) + 0.1 * hidden[40], 0.1 * hidden[1:40:2].mean(0)]
    np.testing.assert_allclose(trained[4], np.average(means, 0, [21, 20]), atol=1e-5)


def test_ranks_that_drift_apart_are_noticed(rows):
    class Drift(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 0.1 + self.params["rank"]

    with pytest.raises(TrainingError, match="workers disagree on.*kernel"):
        fit(rows, mlp(4, 3), loss=LOSSES["classes"], callbacks=[Drift()], numWorkers=2)


@pytest.mark.parametrize(
    "policy",
    [
        "mixed_float16",
        pytest.param("mixed_bfloat16", marks=pytest.mark.slow),
        pytest.param("float64", marks=pytest.mark.slow),
    ],
)
def test_a_dtype_policy_is_kept_and_trains_as_in_plain_fit(rows, policy):
    class Net(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.hidden, self.out = layers.Dense(8, "tanh"), layers.Dense(3)

        def call(self, x):
            return self.out(self.hidden(x))

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    try:
        network = Net()
    finally:
        keras.config.set_dtype_policy("float32")
    network(X)
    network.compile(keras.optimizers.SGD(0.5), LOSSES["classes"])
    model = fit(rows, network, accumulationSteps=2)
    assert keras.config.dtype_policy().name == "float32"
    assert model.getModel().hidden.dtype_policy.name == policy
    assert (values(model.transform(rows), "prediction") == Y).sum() > 30
    network.fit(X, Y, 41, 3, verbose=0)
    assert_same_weights(
        weights(model.getModel()), weights(network), 0.02 if "16" in policy else 1e-6
    )


def test_named_outputs_take_their_compiled_losses_and_their_labels_by_name(rows):
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    outputs = [layers.Dense(1, name="size")(x), layers.Dense(3, name="label")(x)]
    network = keras.Model(x, outputs)
    network.compile(
        "sgd",
        {"label": LOSSES["classes"], "size": "huber"},
        {"label": 2.0, "size": 0.5},
        metrics={"size": ["mae"]},
    )
    model = fit(rows, network, labelCols=["label", "size"], batchSize=16, shuffle=False)
    plain = network.fit(X, [X[:, :1], Y], 16, 3, shuffle=False, verbose=0).history
    assert_same_weights(weights(model.getModel()), weights(network))
    assert_same_history(model, plain, ["loss", "size_mae"])
    assert set(model.history[0]) == {*BOOKKEEPING, *plain}
    with pytest.raises(ConfigError, match="covers output 'size', which has no label"):
        fit(rows, network)


def test_every_named_metric_equals_scikit_learns(rows):
    names = [
        "precision",
        "recall",
        "auc",
        keras.metrics.SparseTopKCategoricalAccuracy(2, name="top"),
    ]
    params = {"learningRate": 0.0, "batchSize": 9, "epochs": 1}
    (record,) = fit(rows, mlp(4, 3), loss=LOSSES["classes"], metrics=names, **params).history
    p = softmax(predict(mlp(4, 3), X))
    expected = metrics.precision_recall_fscore_support(Y, p.argmax(1), average="macro")[:2]
    assert (record["precision"], record["recall"]) == pytest.approx(expected, abs=1e-5)
    assert record["auc"] == pytest.approx(metrics.roc_auc_score(Y, p, multi_class="ovr"), abs=0.005)
    assert record["top"] == pytest.approx(metrics.top_k_accuracy_score(Y, p))

    binary, logit = table(features=X, label=Y == 2), predict(mlp(4, 1), X)[:, 0]
    (record,) = fit(
        binary, mlp(4, 1), loss=LOSSES["binary"], metrics=["accuracy", "f1"], **params
    ).history
    assert record["accuracy"] == pytest.approx(metrics.accuracy_score(Y == 2, logit > 0))
    assert record["f1"] == pytest.approx(metrics.f1_score(Y == 2, logit > 0), abs=1e-5)

    def squared(label, output):
        return keras.ops.square(label - output)

    (record,) = fit(rows, mlp(4, 1), loss="mse", metrics=["rmse", "r2", squared], **params).history
    assert record["squared"] == pytest.approx(record["rmse"] ** 2, rel=1e-4)
    assert record["rmse"] == pytest.approx(metrics.root_mean_squared_error(Y, logit))
    assert record["r2"] == pytest.approx(metrics.r2_score(Y, logit), abs=1e-4)


class OwnCompile(keras.Sequential):
    def compile(self, first, second):
        super().compile()


def synchronized():
    return keras.Sequential(
        [layers.BatchNormalization(synchronized=True, name="bn"), layers.Dense(3)]
    )


@pytest.mark.parametrize(
    ("network", "params", "words"),
    [
        (synchronized, {"numWorkers": 2}, "'bn' is a synchronized|synchronized=True is only"),
        (lambda: OwnCompile([layers.Dense(3)]), {}, "OwnCompile overrides compile"),
        (lambda: mlp(4, 3), {"loss": None}, "loss is required"),
        (lambda: mlp(4, 3), {"loss": "sparse_categorical_crossentropy"}, "from_logits=True"),
        (
            lambda: mlp(4, 1),
            {"loss": keras.losses.Huber(reduction="sum"), "numWorkers": 2},
            "'sum'",
        ),
        (lambda: mlp(4, 1), {"loss": lambda y, p: ops.mean(y - p), "weightCol": "w"}, "each row"),
        (lambda: mlp(4, 3), {"callbacks": [keras.callbacks.BackupAndRestore("x")]}, "BackupAnd"),
        (lambda: mlp(4, 3), {"lrScheduler": lambda optimizer: 3}, "must return a Keras"),
        (
            two_heads,
            {
                "labelCols": ["label", "size"],
                "loss": [keras.losses.SparseCategoricalCrossentropy(True, ignore_class=2), "mse"],
                "accumulationSteps": 2,
            },
            "leaves positions out",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rows, network, params, words):
    with pytest.raises(ConfigError, match=words):
        fit(rows, network, **{"loss": LOSSES["classes"]} | params)


@pytest.mark.parametrize("jit", [False, True] if ON_TENSORFLOW else [False])
def test_many_small_steps_equal_plain_fit(jit):
    x, y = blobs(523)
    network = mlp(4, 8, 3)
    network.compile("sgd", LOSSES["classes"], metrics=["accuracy"], jit_compile=jit)
    rows = table(features=x, label=y, w=np.linspace(1, 2, 523))
    model = fit(rows, network, batchSize=2, epochs=2, shuffle=False, weightCol="w")
    plain = network.fit(x, y, 2, 2, 0, shuffle=False, sample_weight=np.linspace(1, 2, 523)).history
    assert_same_weights(weights(model.getModel()), weights(network))
    assert_same_history(model, plain, ["loss", "accuracy"])
    assert model.history[-1]["compile"] == ("xla" if jit else "off")


@pytest.mark.slow
@pytest.mark.skipif(not ON_TENSORFLOW, reason="only TensorFlow runs many steps in a call")
def test_many_small_steps_on_two_workers_equal_plain_fit():
    x, y = blobs(256 * 4 + 3)  # Only rank 0's last 32 steps have one shape.
    network, weight = mlp(4, 8, 3), np.linspace(1, 2, len(x))
    network.compile("sgd", LOSSES["classes"], metrics=["accuracy"])
    params = {"batchSize": 4, "epochs": 2, "shuffle": False, "weightCol": "w", "numWorkers": 2}
    model = fit(table(features=x, label=y, w=weight), network, **params)
    plain = network.fit(x, y, 4, 2, 0, shuffle=False, sample_weight=weight).history
    assert_same_weights(weights(model.getModel()), weights(network))
    assert_same_history(model, plain, ["loss", "accuracy"])


@pytest.mark.skipif(not ON_TENSORFLOW, reason="XLA is TensorFlow's")
def test_what_xla_cannot_run_is_run_without_it(rows):
    network = with_memory_for(rows=100)
    network.compile("sgd", LOSSES["classes"], jit_compile=True)
    model = fit(rows, network, epochs=1)
    network.compile("sgd", LOSSES["classes"], jit_compile=False)
    network.fit(X, Y, 41, verbose=0)
    assert_same_weights(weights(model.getModel()), weights(network))
    assert model.history[0]["compile"] == "off"


def test_torchs_compilers_are_refused(rows):
    with pytest.raises(ConfigError, match="'inductor', which is for TorchEstimator"):
        fit(rows, mlp(4, 3), loss="mse", compile="inductor")


def test_half_precision_keeps_ids_in_floats_exact():
    stages = [layers.Reshape((1,)), layers.Embedding(2000, 8), layers.Flatten(), layers.Dense(8)]
    network = keras.Sequential([keras.Input((1,)), *stages, layers.ReLU(), layers.Dense(1)])
    ids = np.arange(1001, 1011, dtype=np.float32)[:, None]
    scored = KerasModel(model=network, precision="bf16").transform(table(features=ids))
    np.testing.assert_allclose(values(scored, "prediction"), predict(network, ids), atol=1e-3)

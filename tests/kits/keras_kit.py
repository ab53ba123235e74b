"""What the contract suite needs of Keras."""

import re

import keras
import numpy as np
from keras import layers, losses, ops

from spark_dl_ml import KerasEstimator, KerasModel

NAME = "keras"
Estimator, Model = KerasEstimator, KerasModel
WEIGHTS_FILE = "model.keras"

# For logits unless the name says otherwise.
LOSSES = {
    "classes": losses.SparseCategoricalCrossentropy(from_logits=True),
    "one_hot": losses.CategoricalCrossentropy(from_logits=True),
    "binary": losses.BinaryCrossentropy(from_logits=True),
    "binary_probabilities": "binary_crossentropy",
    "mse": "mse",
}


def mlp(*sizes, batch_norm=False, last=None, dropout=0.0, seed=0):
    if seed is not None:
        keras.utils.set_random_seed(seed)
    stack = [keras.Input(sizes[:1])]
    for size in sizes[1:-1]:
        stack += [layers.Dense(size), *[layers.BatchNormalization(momentum=0.9)] * batch_norm]
        stack += [layers.Activation("tanh"), *([layers.Dropout(dropout)] if dropout else [])]
    return keras.Sequential([*stack, layers.Dense(sizes[-1], last)])


def two_heads(keys=None):
    """From 4 values to 3 and to 1."""
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    outputs = [layers.Dense(3)(x), layers.Dense(1)(x)]
    return keras.Model(x, dict(zip(keys, outputs, strict=True)) if keys else outputs)


def recommender():
    """Takes a user id of any size, an item id below 5, and two floats."""
    keras.utils.set_random_seed(0)
    user, item = (keras.Input((1,), dtype="int64") for _ in range(2))
    floats = keras.Input((2,))
    parts = [layers.Embedding(7, 2)(user % 7)[:, 0], layers.Embedding(5, 2)(item)[:, 0], floats]
    return keras.Model([user, item, floats], layers.Dense(1)(layers.Concatenate()(parts)))


def bag():
    """Takes `ids` below 5 and their `mask`, of any length."""
    keras.utils.set_random_seed(0)
    ids, mask = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None,), name="mask")
    return keras.Model([ids, mask], layers.Dot(1)([layers.Embedding(5, 1)(ids), mask]))


class _Scale(layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=(1,), initializer="ones")

    def call(self, x):
        return x * self.factor


def scale(*shape):
    """Returns its input, until it is trained."""
    return keras.Sequential([keras.Input(shape), _Scale()])


def weights(network):
    return [np.array(ops.convert_to_numpy(each)) for each in network.weights]


def predict(network, *inputs):
    tensors = [ops.convert_to_tensor(each) for each in inputs]
    output = network(tensors if len(tensors) > 1 else tensors[0], training=False)
    if ops.is_tensor(output):
        return ops.convert_to_numpy(output)
    return list(map(ops.convert_to_numpy, keras.tree.flatten(output)))


def train_plainly(
    network, x, y, *, rate, epochs, batch=None, weight=None, clip=None, loss="classes", momentum=0.0
):
    """SGD in one process, with the rows in order. Returns the weights."""
    copy = keras.models.clone_model(network)
    copy.set_weights(weights(network))
    copy.compile(keras.optimizers.SGD(rate, momentum, global_clipnorm=clip), LOSSES[loss])
    copy.fit(x, y, batch or len(x), epochs, sample_weight=weight, shuffle=False, verbose=0)
    return weights(copy)


def mean_of_weighted(losses, weight):
    return (losses * weight).mean()


class _AfterEpoch(keras.callbacks.Callback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_epoch_end(self, epoch, logs=None):
        rate = float(self.model.optimizer.learning_rate)
        if self.action(rank=self.params["rank"], epoch=epoch + 1, rate=rate):
            self.model.stop_training = True


def after_epoch(action):
    """A callback for `action(rank=, epoch=, rate=)`, which stops training by returning True."""
    return _AfterEpoch(action)


class _BeforeStep(keras.callbacks.Callback):
    def __init__(self, action):
        super().__init__()
        self.action, self.steps = action, 0

    def on_train_batch_begin(self, batch, logs=None):
        self.steps += 1
        self.action(rank=self.params["rank"], steps=self.steps)


def before_step(action):
    """A callback for `action(rank=, steps=)`. It counts the steps since training last started."""
    return _BeforeStep(action)


def constant_metric():
    return keras.metrics.MeanMetricWrapper(lambda label, _: ops.ones_like(label), name="constant")


ALWAYS_ON_A_PLATEAU = {"factor": 0.5, "patience": 0, "min_delta": 10}


def with_code_by_value(seed):
    class Doubled(layers.Dense):
        def call(self, x):
            return 2 * super().call(x)

    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((4,)), Doubled(3)])


def in_float64():
    inputs = keras.Input((4,), dtype="float64")
    network = keras.Model(inputs, layers.Dense(3, dtype="float64")(inputs))
    network.dtype_policy = "float64"
    return network


class _Cramped(layers.Layer):
    def __init__(self, rows, **settings):
        super().__init__(**settings)
        self.rows = rows

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if keras.backend.backend() == "torch":
            import torch

            if len(x) > self.rows:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return x
        import tensorflow as tf

        def check(values):
            if len(values) > self.rows:
                raise MemoryError  # TensorFlow turns this into its own error.
            return values

        return tf.ensure_shape(tf.numpy_function(check, [x], x.dtype), x.shape)


def with_memory_for(rows):
    return keras.Sequential([keras.Input((4,)), _Cramped(rows), layers.Dense(3)])


def class_weighted(by_class):
    """A loss with a tensor in its closure."""
    by_class = ops.convert_to_tensor(by_class, "float32")

    def loss(label, output):
        entropy = losses.sparse_categorical_crossentropy(label, output, from_logits=True)
        return entropy * ops.take(by_class, ops.cast(ops.reshape(label, [-1]), "int32"))

    return loss


def linear_then(inputs, outputs, function):
    """One layer, and then `function(ops, x)`, which may use what torch and `keras.ops` share."""

    class Then(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.dense = layers.Dense(outputs)

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return function(ops, self.dense(x))

    keras.utils.set_random_seed(0)
    network = Then()
    network.build((None, inputs))
    return network


def loss_of(function):
    """From `function(ops, output, label)`."""
    return lambda label, output: function(ops, output, label)


def share_right(name="Hits"):
    """Accuracy, as a metric that does not say which way is better."""

    def function(label, output):
        return keras.metrics.sparse_categorical_accuracy(label, output)

    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return keras.metrics.MeanMetricWrapper(function, name=snake_case)


def for_four_rows():
    keras.utils.set_random_seed(0)
    steps = [keras.Input((4,), batch_size=4), layers.Reshape((4, 1))]
    return keras.Sequential([*steps, layers.LSTM(2, stateful=True), layers.Dense(3)])


def per_token():
    """Takes `ids` below 5 and their `mask`, and gives two values for each id."""
    keras.utils.set_random_seed(0)
    ids, mask = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None,), name="mask")
    return keras.Model([ids, mask], layers.Embedding(5, 2)(ids) + 0 * mask[..., None])


def with_frozen_first_layer(frozen_seed, seed):
    frozen = mlp(4, 8, seed=frozen_seed)
    frozen.trainable = False
    return keras.Sequential([keras.Input((4,)), frozen, mlp(8, 8, 3, batch_norm=True, seed=seed)])


def normalizing(mean):
    first = layers.Normalization(mean=mean, variance=1.0)
    return keras.Sequential([keras.Input((4,)), first, layers.Dense(3)])


def sgd(momentum):
    return keras.optimizers.SGD(0.1, momentum)


Hooks = keras.callbacks.Callback
WRONG_HOOK = ("onEpochEnd", "on_epoch_end")
RATE_ARGUMENT = "learning_rate"


def constant_schedule(optimizer, rate):
    return keras.optimizers.schedules.PiecewiseConstantDecay([1], [rate, rate])


def noise():
    layer = layers.GaussianNoise(1.0)
    return lambda x: layer(x, training=True) + keras.random.normal(x.shape)


def with_a_named_layer():
    """From 4 values to 3. Returns it, the name of its first layer, and that layer."""
    first = layers.Dense(8, name="code")
    network = keras.Sequential([keras.Input((4,)), first, layers.ReLU(), layers.Dense(3)])
    return network, "code", keras.Sequential([keras.Input((4,)), first])


def for_a_table(width, size, outputs):
    numbers, categories = keras.Input((width,)), keras.Input((1,), dtype="int64")
    effects = layers.Flatten()(layers.Embedding(size, outputs)(categories))
    return keras.Model([numbers, categories], mlp(width, 16, outputs)(numbers) + effects)

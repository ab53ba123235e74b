"""Models that compute their loss without a label, against Keras's own `fit`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from spark_dl_ml import ConfigError, KerasEstimator, KerasModel
from tests.dataframes import assert_same_weights, blobs, values
from tests.faults import Diary, assert_same_fit
from tests.kits import keras_kit as kit
from tests.tables import table

pytestmark = pytest.mark.keras

X, Y = blobs(41)
SGD = {"optimizer": "sgd", "learningRate": 0.01, "epochs": 2, "batchSize": 10, "shuffle": False}
SGD |= {"verbose": 0, "device": "cpu"}


class Sampling(layers.Layer):
    def __init__(self, is_random, **kwargs):
        super().__init__(**kwargs)
        self.is_random, self.seeds = is_random, keras.random.SeedGenerator(7)

    def call(self, inputs):
        mean, log_variance = inputs
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds) if self.is_random else 0.5
        return mean + ops.exp(log_variance / 2) * noise


class VAE(keras.Model):
    """It has no `call` and no `get_config`, and returns its "total_loss" as "loss"."""

    def __init__(self, encoder, decoder, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.decoder = encoder, decoder
        self.total, self.divergence = (
            keras.metrics.Mean(name=n) for n in ("total_loss", "kl_loss")
        )

    @property
    def metrics(self):
        return [self.total, self.divergence]

    def losses_of(self, data):
        mean, log_variance, code = self.encoder(data)
        error = ops.mean(ops.sum(ops.square(data - self.decoder(code)), axis=1))
        divergence = (
            ops.mean(ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, axis=1))
            / 2
        )
        return error + divergence, divergence

    def train_step(self, data):
        if keras.backend.backend() == "torch":
            self.zero_grad()
            total, divergence = self.losses_of(data)
            total.backward()
            gradients = [each.value.grad for each in self.trainable_weights]
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                total, divergence = self.losses_of(data)
            gradients = tape.gradient(total, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.total.update_state(total)
        self.divergence.update_state(divergence)
        return {"loss": self.total.result(), "kl_loss": self.divergence.result()}


def build_vae(is_random=False):
    def dense(size, seed, **more):
        return layers.Dense(size, kernel_initializer=keras.initializers.GlorotUniform(seed), **more)

    x, code = keras.Input((4,)), keras.Input((2,))
    hidden = dense(8, 0, activation="tanh")(x)
    mean, log_variance = dense(2, 1, name="mean")(hidden), dense(2, 2)(hidden)
    encoder = keras.Model(x, [mean, log_variance, Sampling(is_random)([mean, log_variance])])
    return VAE(encoder, keras.Model(code, dense(4, 3)(code)))


@pytest.mark.any_backend
def test_a_vae_trains_on_two_workers_and_gives_its_codes():
    rows = table(features=X[:40])
    model, plain = KerasEstimator(model=build_vae, numWorkers=2, **SGD).fit(rows), build_vae()
    plain.compile(keras.optimizers.SGD(0.01))
    history = []
    for _ in range(2):  # On torch, Keras's own fit refuses a model without `call`.
        plain.reset_metrics()
        *_, logs = (plain.train_step(ops.convert_to_tensor(x)) for x in np.split(X[:40], 4))
        history.append({name: float(value) for name, value in logs.items()})
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    for name in ("loss", "kl_loss"):
        expected = [each[name] for each in history]
        assert [each[name] for each in model.history] == pytest.approx(expected, rel=1e-5)
    for layer in ("encoder", "mean"):
        codes = values(model.setOutputLayer(layer).transform(rows), "prediction")
        np.testing.assert_allclose(codes, plain.encoder.predict(X[:40], verbose=0)[0], atol=1e-5)


def test_a_vae_goes_on_from_its_checkpoint(tmp_path):
    net, rows = KerasEstimator(model=build_vae, **SGD), table(features=X)
    whole = net.fit(rows)
    first = net.setParams(checkpointPath=tmp_path, epochs=1).fit(rows)
    resumed = net.setEpochs(2).fit(rows)
    assert resumed.history[0] == first.history[0]
    assert_same_weights(kit.weights(resumed.getModel()), kit.weights(whole.getModel()))


@pytest.mark.slow
def test_an_instance_of_a_vae_survives_a_restart_and_a_save(spark, tmp_path):
    diary, rows = Diary(tmp_path), table(features=X, label=Y)
    net = KerasEstimator(
        model=build_vae(True), labelCol="", callbacks=[kit.after_epoch(diary)], **SGD
    )
    whole, diary.at = net.fit(rows), 2
    with pytest.warns(UserWarning, match="restarts"):
        net.fit(rows).save(tmp_path / "model")
    assert_same_fit(kit, KerasModel.load(tmp_path / "model"), whole)


class Reconstructing(layers.Layer):
    def call(self, inputs):
        self.add_loss(ops.mean(ops.square(inputs[0] - inputs[1])))
        return inputs[1]


def with_add_loss():
    x = keras.Input((4,))
    return keras.Model(x, Reconstructing()([x, kit.mlp(4, 2, 4)(x)]))


@pytest.mark.any_backend
def test_add_loss_needs_no_label_and_validates():
    rows = table(features=X, held=np.arange(41) >= 31)
    net = KerasEstimator(
        model=with_add_loss(), validationIndicatorCol="held", accumulationSteps=3, **SGD
    )
    model, plain = net.fit(rows), with_add_loss()
    plain.compile(keras.optimizers.SGD(0.01))
    plain.fit(X[:31], batch_size=10, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    assert model.history[-1]["val_loss"] == pytest.approx(
        plain.evaluate(X[31:], verbose=0), rel=1e-5
    )
    np.testing.assert_allclose(
        values(model.transform(rows), "prediction"), kit.predict(plain, X), atol=1e-5
    )


def test_without_a_label_a_model_needs_a_loss_of_its_own_and_takes_no_weights(no_staging):
    rows = table(features=X, w=Y)
    with pytest.raises(ConfigError, match="no loss of its own"):
        KerasEstimator(model=kit.mlp(4, 3), inputShapes=[[4]]).fit(rows)
    with pytest.raises(ConfigError, match="weightCol weighs"):
        KerasEstimator(model=with_add_loss(), weightCol="w", inputShapes=[[4]]).fit(rows)

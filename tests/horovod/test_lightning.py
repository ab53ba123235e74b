"""A module as it was written for Horovod and Lightning 1, against plain torch."""

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel

import spark_dl_ml.horovod.lightning as hvd
from spark_dl_ml.horovod import Compression, SparkBackend, Store
from tests.dataframes import assert_same_weights, blobs, frame, values
from tests.tables import table

pl, torch = pytest.importorskip("pytorch_lightning"), pytest.importorskip("torch")
kit = pytest.importorskip("tests.kits.torch_kit")

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.imports("pytorch_lightning", "spark_dl_ml._torch.lightning.framework"),
]

X, Y = blobs(30)
COLUMNS = {"features": X, "label": Y, "val": np.arange(30) >= 24}


class Old(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = kit.mlp(4, 8, 3)

    def forward(self, x):
        return self.layers(x.float().reshape(-1, 4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch["features"]), batch["label"].long())

    def validation_step(self, batch, index):
        self.log("val_loss", loss := self.training_step(batch, index))
        return {"seen": loss}

    def validation_epoch_end(self, outputs):
        self.log("mean_of_outputs", torch.stack([each["seen"] for each in outputs]).mean())


class Counting(pl.Callback):
    ends = 0

    def on_epoch_end(self, trainer, module):
        self.ends += 1

    def on_train_end(self, trainer, module):
        assert self.ends == 4


def estimator(**params):
    usual = {"feature_cols": ["features"], "input_shapes": [[-1, 2, 2]], "label_cols": ["label"]}
    usual |= {"batch_size": 6, "epochs": 2, "validation": "val", "shuffle": False, "verbose": 0}
    return hvd.TorchEstimator(**{"model": Old(), "use_gpu": False} | usual | params)


def plainly(**steps):
    return kit.train_plainly(
        kit.mlp(4, 8, 3), X[:24], Y[:24], rate=0.1, epochs=2, batch=12, **steps
    )


def test_its_conventions_and_old_hooks_hold(tmp_path):
    callbacks = [
        Counting(),
        pl.callbacks.EarlyStopping("val_loss"),
        pl.callbacks.ModelCheckpoint(tmp_path),
    ]
    net = estimator(backend=SparkBackend(2), store=Store.create(tmp_path), callbacks=callbacks)
    net.setParams(
        logger=pl.loggers.CSVLogger(tmp_path),
        log_every_n_steps=1,
        trainer_args={"gradient_clip_val": 0.5},
    )
    model = net.fit(table(**COLUMNS))
    assert_same_weights(kit.weights(model.getModel()), plainly(clip=0.5))
    assert model.getHistory()["mean_of_outputs"] == pytest.approx(model.getHistory()["val_loss"])
    assert list(tmp_path.glob("lightning_logs/*/metrics.csv"))


def test_a_model_checkpoint_has_its_best_epoch_returned(tmp_path):
    worst = pl.callbacks.ModelCheckpoint(tmp_path, monitor="val_loss", mode="max")
    network = estimator(num_proc=1, epochs=3, callbacks=[worst]).fit(table(**COLUMNS)).getModel()
    (file,) = tmp_path.glob("epoch=0-*.ckpt")
    assert_same_weights(kit.weights(network), kit.weights(Old.load_from_checkpoint(file)), 0)


def test_gradients_may_be_compressed_and_a_plain_module_trains_too():
    rows = table(**COLUMNS)
    halved = kit.weights(
        estimator(num_proc=2, gradient_compression=Compression.fp16).fit(rows).getModel()
    )
    assert_same_weights(halved, plainly(), 1e-3)
    assert abs(halved[0] - plainly()[0]).max() > 1e-6
    network = kit.mlp(4, 8, 3)
    plain = estimator(
        model=network, optimizer=torch.optim.SGD(network.parameters(), 0.05), num_proc=2
    )
    plain.setParams(
        loss=lambda output, y: torch.nn.functional.cross_entropy(output, y.long()),
        input_shapes=[[-1, 4]],
    )
    assert_same_weights(kit.weights(plain.fit(rows).getModel()), plainly())


@pytest.mark.slow
def test_it_works_in_a_pipeline_and_is_saved(spark, tmp_path):
    rows = frame(spark, **COLUMNS)
    Pipeline(stages=[estimator(num_proc=2)]).save(str(tmp_path / "pipeline"))
    Pipeline.load(str(tmp_path / "pipeline")).fit(rows).save(str(tmp_path / "model"))
    (model,) = PipelineModel.load(str(tmp_path / "model")).stages
    assert_same_weights(kit.weights(model.getModel()), plainly())
    scored = model.setOutputCols(["chances"]).transform(rows)
    np.testing.assert_allclose(
        values(scored, "chances"), kit.predict(model.getModel(), X), atol=1e-5
    )

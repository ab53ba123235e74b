"""A LightningModule scores as under `Trainer.predict`."""

import numpy as np
import pandas as pd
import pytest

from spark_dl_ml import ConfigError, LightningEstimator, TorchEstimator, TorchModel
from tests.dataframes import blobs, softmax, values
from tests.tables import table

pl, torch = pytest.importorskip("lightning.pytorch"), pytest.importorskip("torch")
kit = pytest.importorskip("tests.kits.torch_kit")
modules = pytest.importorskip("tests.torch.lightning.modules")

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.imports("spark_dl_ml._torch.lightning.framework"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:validation_step is not called"),
]


class OnFeatures(modules.Classifier):
    """Each hook changes the answer, and so does their order."""

    def on_predict_start(self):
        self.shift = 1.0

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch + self.shift

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch.to(device).square()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch / 3 if self.trainer.predicting else batch


class OnPairs(modules.Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        x -= 2
        return x + torch.randn_like(x) / 99 if self.trainer.training else x, y.long()

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        x, _ = batch
        return self(x).argmax(1)


class Smoothing(modules.Classifier):
    def predict_step(self, batch):
        return (self(batch) + self(-batch)).softmax(1)


def lightnings_answer(module, x):
    rows = torch.tensor(x)
    if isinstance(module, OnPairs):
        rows = torch.utils.data.TensorDataset(rows, torch.ones(len(x)))
    trainer = pl.Trainer(accelerator="cpu", barebones=True)
    answers = trainer.predict(module, torch.utils.data.DataLoader(rows, 16))
    return torch.cat(answers).reshape(len(x), -1).numpy()


@pytest.mark.parametrize("kind", [OnFeatures, OnPairs, Smoothing])
@pytest.mark.parametrize("batch_rows", [1, 2, 3, None])
def test_a_module_that_was_trained_elsewhere_gives_lightnings_answer(kind, batch_rows):
    random = np.random.default_rng(batch_rows or 0)
    x = random.normal(size=(random.integers(7, 30), 4)).astype(np.float32) * 3
    model = TorchModel(model=kind(), inferenceBatchSize=batch_rows, device="cpu")
    scored = values(model.transform(table(features=x)), "prediction")
    np.testing.assert_allclose(scored, lightnings_answer(kind(), x), atol=1e-5)


def test_a_fitted_module_has_its_hooks_run_and_a_task_takes_the_scores_of_forward():
    x, y = blobs()
    rows = table(features=x, label=y)
    net = LightningEstimator(model=OnPairs, epochs=2, verbose=0, device="cpu")
    raw = net.fit(rows)
    expected = lightnings_answer(raw.getModel(), x)
    np.testing.assert_array_equal(values(raw.transform(rows), "prediction"), expected)

    with pytest.warns(UserWarning, match="predict_step does nothing beside task"):
        model = net.setTask("classification").fit(rows)
    chances = softmax(kit.predict(model.getModel(), x - 2))
    np.testing.assert_allclose(values(model.transform(rows), "probability"), chances, atol=1e-5)


@pytest.mark.slow
def test_a_module_that_scores_through_onnx_has_its_hooks():
    pytest.importorskip("onnxscript")
    x, _ = blobs()
    model = TorchModel(model=OnFeatures(), precision="int8", device="cpu")
    scored = np.array(model.predict(pd.DataFrame({"features": list(x)}))["prediction"].tolist())
    expected = lightnings_answer(OnFeatures(), x)
    np.testing.assert_allclose(scored, expected, atol=abs(expected).max() / 20)


def test_what_needs_real_labels_or_would_train_without_the_hooks_is_refused():
    class NeedsLabels(modules.Classifier):
        def predict_step(self, batch, batch_idx):
            x, y = batch
            return self(x) * y[:, None]

    x, y = blobs()
    rows = table(features=x, label=y)
    with pytest.raises(ConfigError, match="no batch without real labels.*predictStep"):
        TorchModel(model=NeedsLabels(), device="cpu").transform(rows)
    with pytest.raises(ConfigError, match="on_after_batch_transfer.*Use LightningEstimator"):
        TorchEstimator(model=OnPairs(), loss="cross_entropy", device="cpu").fit(rows)

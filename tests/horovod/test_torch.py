"""Programs as they were written for Horovod, against what its conventions give in plain torch."""

import ast
import copy
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import types

import spark_dl_ml.horovod as hvd
from spark_dl_ml import ConfigError, DataError
from spark_dl_ml._ml.params import stubs
from spark_dl_ml.horovod import lightning
from tests.dataframes import assert_same_weights, blobs, frame, values
from tests.tables import table

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
kit = pytest.importorskip("tests.kits.torch_kit")

X, Y = blobs(26)


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.classes, self.amount = nn.Linear(4, 3), nn.Linear(5, 1)

    def forward(self, square, count):
        assert (square.shape[1:], count.dtype) == ((2, 2), torch.float32)
        flat = square.flatten(1)
        return self.classes(flat), self.amount(torch.cat([flat, count], 1))


def cross_entropy(output, label, reduction="mean"):
    assert label.dtype == torch.float32
    return functional.cross_entropy(output, label.long(), reduction=reduction)


def simple(**params):
    network = kit.mlp(4, 1)
    usual = {"optimizer": torch.optim.SGD(network.parameters(), 0.05), "loss": nn.MSELoss()}
    usual |= {"feature_cols": ["features"], "input_shapes": [[-1, 4]], "label_cols": ["y"]}
    return hvd.TorchEstimator(model=network, **usual | {"num_proc": 1, "verbose": 0} | params)


@pytest.fixture(scope="module")
def rows(spark):
    columns = {"n": np.arange(26) % 2, "y": Y.astype(int), "z": Y * 2, "w": Y + 1}
    return frame(spark, features=X, val=np.arange(26) >= 24, **columns).cache()


def test_its_conventions_hold(rows, tmp_path):
    network = TwoWay()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.5)
    estimator = hvd.TorchEstimator(
        backend=hvd.SparkBackend(num_proc=2),
        store=hvd.Store.create(str(tmp_path / "store")),
        model=network,
        optimizer=optimizer,
        loss=[cross_entropy, functional.mse_loss],
        metrics=[[lambda output, label: label.mean()], [cross_entropy, functional.l1_loss]],
        feature_cols=["features", "n"],
        input_shapes=[[-1, 2, 2], [-1, 1]],
        label_cols=["y", "z"],
        sample_weight_col="w",
        validation="val",
        batch_size=3,
        backward_passes_per_step=2,
        epochs=2,
        shuffle=False,
        use_gpu=False,
        verbose=0,
    )
    Pipeline(stages=[estimator]).fit(rows).save(str(tmp_path / "saved"))
    (model,) = PipelineModel.load(str(tmp_path / "saved")).stages

    plain = copy.deepcopy(network)
    steps = torch.optim.SGD(plain.parameters(), lr=0.02, momentum=0.5)
    inputs = torch.tensor(X).view(-1, 2, 2), (torch.arange(26) % 2).float()[:, None]
    y = torch.tensor(Y).float()
    for batch in torch.arange(24).split(12) * 2:
        classes, amount = plain(*(each[batch] for each in inputs))
        losses = cross_entropy(classes, y[batch], "none") + (amount[:, 0] - 2 * y[batch]) ** 2
        steps.zero_grad()
        ((losses * (y[batch] + 1)).mean() / 2).backward()
        steps.step()
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    assert optimizer.param_groups[0]["lr"] == model.getOptimizer().param_groups[0]["lr"] == 0.01

    classes, amount = kit.predict(plain, *inputs)
    last = model.getHistory()[-1]
    assert (last["epoch"], list(last["train"])) == (1, ["loss", "all_metrics"])
    assert last["train"]["all_metrics"][0] == pytest.approx({"group_0_y": 1, "group_0_z": 2})
    error = np.abs(amount[24:, 0] - 2 * Y[24:]).mean()
    assert last["validation"]["all_metrics"][1]["group_1_z"] == pytest.approx(error, abs=1e-5)

    scored = model.transform(rows.drop("y", "z"))
    added = [(field.name, field.dataType) for field in scored.schema[4:]]
    assert added == [("y__output", VectorUDT()), ("z__output", types.DoubleType())]
    np.testing.assert_allclose(values(scored, "y__output"), classes, atol=1e-5)
    renamed = model.setOutputCols(["a.b", "c"]).transform(rows)
    np.testing.assert_allclose(values(renamed, "c"), amount[:, 0], atol=1e-5)


@pytest.mark.parametrize("cls", [hvd.TorchEstimator, hvd.KerasEstimator, lightning.TorchEstimator])
def test_every_param_is_a_typed_keyword(cls):
    typed = ast.parse(Path(stubs.__file__).with_suffix(".pyi").read_text())
    stub = next(base for base in cls.__mro__ if base.__module__ == stubs.__name__)
    (init, *_) = next(n for n in typed.body if getattr(n, "name", "") == stub.__name__).body
    keywords = {each.arg for each in init.args.kwonlyargs if each.annotation}
    assert init.name == "__init__"
    assert keywords == {param.name for param in cls().params}
    cls(**dict.fromkeys(keywords))  # Most of Horovod's defaults are None.


def test_a_run_id_resumes_for_so_many_more_epochs(tmp_path):
    rows = table(features=X, y=Y)
    estimator = simple(store=hvd.Store.create(tmp_path), epochs=2, validation=0.2, random_seed=3)
    first = estimator.fit(rows)
    second = estimator.setRunId(first.getRunId()).fit(rows)
    whole = simple(epochs=4, validation=0.2, random_seed=3).fit(rows)
    assert_same_weights(kit.weights(second.getModel()), kit.weights(whole.getModel()), 0)
    assert [each["epoch"] for each in second.getHistory()] == [0, 1]
    assert estimator.fit(rows, {estimator.batch_size: 4}).getRunId() != first.getRunId()
    with pytest.raises(ConfigError, match="run_id .* its own rows.*getModel"):
        estimator.fit(table(features=X[:20], y=Y[:20]))


@pytest.mark.heavy
def test_an_estimator_is_saved_and_fits_on_parquet(rows, tmp_path):
    store = hvd.Store.create(str(tmp_path), save_runs=False, storage_options={"key": "hidden"})
    train = rows.where("not val")
    train.write.parquet(store.get_train_data_path())
    rows.where("val").write.parquet(store.get_val_data_path())
    assert "hidden" not in simple(store=store).explainParams()
    simple(store=store).save(str(tmp_path / "saved"))
    estimator = hvd.TorchEstimator.load(str(tmp_path / "saved")).setStore(store)
    expected = kit.weights(simple().fit(train).getModel())
    assert_same_weights(kit.weights(estimator.fit_on_parquet().getModel()), expected)
    model = estimator.fit_on_parquet({estimator.validation: 0.5})
    assert_same_weights(kit.weights(model.getModel()), expected)
    assert "validation" in model.getHistory()[0]


def test_a_model_around_a_network_rounds_to_its_labels_type(rows):
    network = kit.mlp(4, 1)
    columns = {"feature_columns": ["features"], "label_columns": ["y"]}
    scored = hvd.TorchModel(model=network, input_shapes=[[-1, 4]], **columns).transform(rows)
    assert scored.schema["y__output"].dataType == types.LongType()
    assert (values(scored, "y__output") == kit.predict(network, X)[:, 0].round()).all()


def test_what_only_tuned_the_reader_gets_one_warning(rows):
    tuned = {
        "train_reader_num_workers": 8,
        "inmemory_cache_all": True,
        "reader_pool_type": "thread",
    }
    with pytest.warns(UserWarning, match="Horovod") as caught:
        simple(backend=hvd.SparkBackend(1, use_gloo=True), num_proc=None, **tuned).fit(rows)
    (message,) = [str(each.message) for each in caught if "Horovod" in str(each.message)]
    assert message.endswith(": inmemory_cache_all, train_reader_num_workers, use_gloo.")


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"transformation_fn": len}, "transformation_fn must return"),
        (
            {"train_minibatch_fn": lambda *_: None},
            r"train_minibatch_fn must return \(outputs, loss\)",
        ),
        ({"train_minibatch_fn": lambda _, optimizer, *__: optimizer.state}, "spark_dl_ml.run"),
        ({"loss_constructors": [nn.MSELoss]}, "Set one of them"),
        ({"feature_cols": ["feature"]}, "^featuresCol names column 'feature'"),
        ({"sample_weight_col": "features"}, "(?s)^weightCol takes.*weightCol is sample_weight_col"),
        ({"input_shapes": [[-1, 5]]}, "Check featuresCols?.* inputShapes"),
        ({"num_proc": 3}, "(?s)numWorkers is 3.*numWorkers is num_proc"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"backend": hvd.SparkBackend(1)}, "Both backend and num_proc"),
        ({"label_cols": None}, "label_cols is required"),
        ({"store": hvd.Store.create("nowhere"), "run_id": "../up"}, "run_id cannot"),
    ],
)
def test_an_error_leads_to_horovods_keyword(rows, params, words):
    with pytest.raises((ConfigError, DataError), match=words):
        simple(**params).fit(rows)

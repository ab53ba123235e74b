"""The keywords with which Horovod's users changed the rows, the steps and the gradients."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spark_dl_ml.horovod as hvd
from tests.dataframes import assert_same_weights, blobs
from tests.tables import table

X, Y = blobs(48)
ROWS = table(features=X, y=Y, shift=np.ones(48), val=np.arange(48) >= 36)


@pytest.fixture
def fit(kit):
    def fit(rows=ROWS, **params):
        usual = {"model": kit.mlp(4, 8, 1), "optimizer": kit.sgd(0.0), "feature_cols": ["features"]}
        usual |= {"label_cols": ["y"], "validation": "val", "num_proc": 1, "batch_size": 6}
        usual |= {"shuffle": False, "use_gpu": False, "verbose": 0, "loss": "mse"}
        if kit.NAME == "keras":
            return hvd.KerasEstimator(**usual | params).fit(rows)
        usual |= {"loss": kit.nn.MSELoss(), "input_shapes": [[-1, 4]]}
        return hvd.TorchEstimator(**usual | params).fit(rows)

    return fit


def plainly(kit, x=X[:36], y=Y[:36], **steps):
    steps = {"rate": 0.1, "epochs": 1, "batch": 6} | steps
    return kit.train_plainly(kit.mlp(4, 8, 1), x, y[:, None], loss="mse", **steps)


@pytest.mark.slow_on_keras
def test_transformation_fn_changes_features_and_labels_for_training_alone(kit, fit):
    def transformation(frame):
        frame["features"] = [
            row + by for row, by in zip(frame["features"], frame.pop("shift"), strict=True)
        ]
        return frame.assign(target=frame["y"] / 2)

    model = fit(
        label_cols=["target"],
        transformation_fn=transformation,
        transformation_edit_fields=[("target", np.float32, (), False)],
        transformation_removed_fields=["shift", "y"],
    )
    assert_same_weights(kit.weights(model.getModel()), plainly(kit, X[:36] + 1, Y[:36] / 2))
    scored = model._scorer.transform(table(features=X)).rows.columns[-1].to_pylist()
    np.testing.assert_allclose(scored, kit.predict(model.getModel(), X), atol=1e-5)


@pytest.mark.one_framework
def test_steps_per_epoch_go_on_through_the_rows_and_validation_takes_its_first(kit, fit):
    model = fit(train_steps_per_epoch=2, validation_steps_per_epoch=1, epochs=3)
    assert_same_weights(kit.weights(model.getModel()), plainly(kit))
    error = np.square(kit.predict(model.getModel(), X[36:42])[:, 0] - Y[36:42]).mean()
    assert model.getHistory()[-1]["validation"]["loss"] == pytest.approx(error, abs=1e-5)


@pytest.mark.slow_on_keras
def test_compressed_gradients_are_close_but_not_exact(kit, fit):
    found = kit.weights(fit(num_proc=2, gradient_compression=hvd.Compression.fp16).getModel())
    expected = plainly(kit, rate=0.2, batch=12)
    assert_same_weights(found, expected, 2e-3)
    assert abs(found[0] - expected[0]).max() > 1e-6


def clipping(model, optimizer, transform_outputs, loss_fn, inputs, labels, sample_weights):
    from torch.nn.utils import clip_grad_norm_

    optimizer.zero_grad()
    outputs, labels = transform_outputs(model(*inputs), labels)
    loss = loss_fn(outputs, labels, sample_weights)
    loss.backward()
    optimizer.synchronize()
    clip_grad_norm_(model.parameters(), 0.5)
    with optimizer.skip_synchronize():
        optimizer.step()
    return outputs, loss


@pytest.mark.one_framework
def test_train_minibatch_fn_may_change_the_gradient_of_a_constructed_loss(kit, fit):
    rows = table(features=X[:39], y=Y[:39], val=np.arange(39) >= 37)
    model = fit(
        rows,
        num_proc=2,
        train_minibatch_fn=clipping,
        loss=None,
        loss_constructors=[kit.nn.MSELoss],
        metrics=[[kit.nn.L1Loss()]],
    )
    assert_same_weights(
        kit.weights(model.getModel()), plainly(kit, X[:37], Y[:37], rate=0.2, batch=12, clip=0.5)
    )
    error = np.abs(kit.predict(model.getModel(), X[37:39])[:, 0] - Y[37:39]).mean()
    assert model.getHistory()[0]["validation"]["all_metrics"] == [
        {"group_0_y": pytest.approx(error)}
    ]


@pytest.mark.keras
def test_keras_labels_get_their_label_shapes():
    from tests.kits import keras_kit as kit

    def corner(label, output):
        return kit.ops.square(label[:, 1, 0] - output[:, 0])

    rows = table(features=X[:36], y=np.outer(Y[:36], [9, 9, 1, 9]))
    net = hvd.KerasEstimator(
        model=kit.mlp(4, 8, 1), optimizer=kit.sgd(0.0), loss=corner, num_proc=1, verbose=0
    )
    net.setParams(
        feature_cols=["features"],
        label_cols=["y"],
        label_shapes=[[-1, 2, 2]],
        batch_size=6,
        shuffle=False,
    )
    assert_same_weights(kit.weights(net.fit(rows).getModel()), plainly(kit))


@pytest.mark.parametrize(
    "make", [hvd.Store.create, hvd.LocalStore, hvd.FilesystemStore, hvd.DBFSLocalStore]
)
def test_a_store_reads_and_writes(tmp_path, make):
    store = make(str(tmp_path / "store"))
    note = f"{store.get_logs_path('run')}/note.txt"
    assert not store.exists(note)
    store.write_text(note, "é")
    assert (store.exists(note), store.read(f"file://{note}")) == (True, "é".encode())
    with store.get_local_output_dir_fn("run")() as folder:
        pq.write_to_dataset(pa.table({"x": [1]}), f"{folder}/rows")
        store.sync_fn("run")(folder)
    rows = f"{store.get_run_path('run')}/rows"
    assert store.get_parquet_dataset(rows).read().to_pydict() == {"x": [1]}
    assert (store.is_parquet_dataset(rows), store.is_parquet_dataset(note)) == (True, False)


@pytest.mark.one_framework
def test_a_store_lists_a_runs_checkpoints(kit, fit, tmp_path):
    store = hvd.LocalStore(str(tmp_path))
    (checkpoint,) = store.get_checkpoints(fit(store=store).getRunId())
    assert store.read(checkpoint).startswith(b'{"formatVersion"')


def test_an_hdfs_store_puts_its_host_into_the_url_and_hides_the_rest():
    store = hvd.HDFSStore(
        "/user/x", host="node", port=8020, kerb_ticket="/secret", driver="libhdfs"
    )
    assert (store.get_runs_path(), dict(store.storage_options)) == (
        "hdfs://node:8020/user/x/runs",
        {"kerb_ticket": "/secret"},
    )
    assert repr(hvd.Store.create("hdfs:///x")) == "HDFSStore('hdfs:///x')"

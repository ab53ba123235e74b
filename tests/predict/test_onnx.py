import numpy as np
import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml.preprocess import PadSequences
from tests.dataframes import blobs, frame, values

pytestmark = pytest.mark.heavy

onnxruntime = pytest.importorskip("onnxruntime")


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


@pytest.mark.any_backend
def test_a_saved_fit_is_exported(df, kit, estimator, tmp_path):
    estimator(model=kit.mlp(4, 8, 3, batch_norm=True, dropout=0.5)).fit(df).save(tmp_path / "model")
    model, x = kit.Model.load(tmp_path / "model"), blobs()[0]
    model.exportOnnx(tmp_path / "net.onnx")
    for rows in (x, x[:1]):
        (found,) = run(tmp_path / "net.onnx", input_0=rows)
        np.testing.assert_allclose(found, kit.predict(model.getModel(), rows), atol=1e-5)


@pytest.mark.slow_on_keras
def test_a_wrapped_network_learns_its_inputs_from_rows(spark, kit, tmp_path):
    def keywords(columns):
        return dict(zip(("ids", "mask"), PadSequences()(columns), strict=True))

    model = kit.Model(model=kit.bag(), preprocess=keywords, inputTypes=["int32", "float32"])
    with pytest.raises(ConfigError, match=r"exportOnnx\(path, dataset\)"):
        model.exportOnnx(tmp_path / "net.onnx")
    model.exportOnnx(tmp_path / "net.onnx", frame(spark, features=[[1, 2], [3]]))
    ids, mask = np.int32([[1, 2, 3, 4]]), np.float32([[1, 1, 1, 0]])
    (found,) = run(tmp_path / "net.onnx", ids=ids, mask=mask)
    np.testing.assert_allclose(found, kit.predict(kit.bag(), ids, mask), atol=1e-5)


@pytest.mark.one_framework
def test_int8_scores_nearly_as_floats_do_at_any_batch_size(df, kit):
    network = kit.mlp(4, 64, 3)
    model = kit.Model(model=network, precision="int8", inferenceBatchSize=59)
    errors = values(model.transform(df.coalesce(1)), "prediction") - kit.predict(
        network, blobs()[0]
    )
    assert 1e-5 < np.abs(errors).max() < 0.05


def test_int8_is_refused_where_it_cannot_run(rows, kit):
    model = kit.Model(model=kit.mlp(4, 3), precision="int8", device="cuda")
    with pytest.raises(ConfigError, match="'int8' is (only for a TorchModel|for CPUs)"):
        model.transform(rows)

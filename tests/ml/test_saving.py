import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel, tuning
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import StandardScaler

from spark_dl_ml import ConfigError, DataError
from spark_dl_ml._cluster import folders
from tests.dataframes import assert_same_weights, blobs, frame, values

FIXTURES = Path(__file__).parent.parent / "fixtures"


def edit_metadata(path, **changes):
    file = path / "metadata" / "part-00000"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.any_backend
@pytest.mark.any_spark
def test_a_model_comes_back_whole_from_any_path(df, kit, estimator, tmp_path):
    model = estimator(predictionCol="guess", metrics=["accuracy"]).fit(df)
    model.save(f"file:{tmp_path}/naïve model [1]")
    shutil.move(tmp_path / "naïve model [1]", tmp_path / "moved 100%")
    loaded = kit.Model.load(tmp_path / "moved 100%")
    assert (loaded.uid, loaded.history) == (model.uid, model.history)
    assert loaded.extractParamMap() == model.extractParamMap()
    assert loaded.transform(df).collect() == model.transform(df).collect()
    files = [path for path in (tmp_path / "moved 100%").rglob("*") if path.is_file()]
    assert kit.WEIGHTS_FILE in [path.name for path in files]
    for unwanted in (b"spark_dl_ml._", b"site-packages"):
        assert not any(unwanted in path.read_bytes() for path in files)


@pytest.mark.any_backend
def test_an_estimator_comes_back_with_its_objects(df, kit, estimator, tmp_path):
    stop = kit.after_epoch(lambda epoch, **_: epoch == 2)
    net = estimator(epochs=5, callbacks=[stop], featuresCols=[["features"]], memoryLimit="1g")
    net.save(str(tmp_path / "net"))
    assert b"spark_dl_ml._" not in (tmp_path / "net" / "code.pkl").read_bytes()
    loaded = kit.Estimator.load(str(tmp_path / "net"))
    first, second = net.fit(df), loaded.fit(df)
    assert (loaded.uid, loaded.getMemoryLimit(), len(second.history)) == (net.uid, "1g", 2)
    assert_same_weights(kit.weights(second.getModel()), kit.weights(first.getModel()), 0)


@pytest.mark.heavy
@pytest.mark.slow_on_keras
@pytest.mark.parametrize(
    "kind", ["CrossValidator", pytest.param("TrainValidationSplit", marks=pytest.mark.slow)]
)
def test_a_tuned_pipeline_saves_and_loads(df, kit, estimator, tmp_path, kind):
    def build(input_shapes, num_classes, hidden):
        return kit.mlp(input_shapes[0][0], hidden, num_classes, seed=None)

    workers = 2 if kind == "CrossValidator" else 1
    net = estimator(
        model=build, modelParams={"hidden": 4}, featuresCol="x", epochs=20, numWorkers=workers
    )
    pipeline = Pipeline(stages=[StandardScaler(inputCol="features", outputCol="x"), net])
    grid = [
        {net.learningRate: 1e-9, net.modelParams: {"hidden": 2}},
        {net.learningRate: 0.1, net.modelParams: {"hidden": 8}},
    ]
    search = getattr(tuning, kind)(
        estimator=pipeline,
        estimatorParamMaps=grid,
        evaluator=MulticlassClassificationEvaluator(),
        parallelism=2,
        seed=0,
        **{"numFolds": 2} if kind == "CrossValidator" else {},
    )
    search.save(str(tmp_path / "search"))
    best = type(search).load(str(tmp_path / "search")).fit(df)
    best.save(str(tmp_path / "best"))
    loaded = type(best).load(str(tmp_path / "best"))

    assert loaded.getEstimatorParamMaps() == grid
    assert loaded.transform(df).collect() == best.transform(df).collect()
    assert isinstance(loaded.bestModel, PipelineModel)
    assert_same_weights(
        kit.weights(loaded.bestModel.stages[1].getModel()),
        kit.weights(pipeline.fit(df, grid[1]).stages[1].getModel()),
        tolerance=0,
    )


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_saving_over_a_model_needs_overwrite_and_a_failure_keeps_it(
    spark, kit, estimator, tmp_path
):
    path = str(tmp_path / "net")
    estimator(epochs=1).save(path)
    with pytest.raises(FileExistsError, match="overwrite"):
        estimator(epochs=2).save(path)
    with pytest.raises(ConfigError, match="loss cannot be sent"):
        estimator(lambda *_: spark, epochs=3).write().overwrite().save(path)
    assert kit.Estimator.load(path).getEpochs() == 1
    estimator(epochs=4).write().overwrite().save(path)
    assert kit.Estimator.load(path).getEpochs() == 4
    assert [each.name for each in tmp_path.iterdir()] == ["net"]


@pytest.mark.slow_on_keras
@pytest.mark.usefixtures("spark")
def test_damaged_newer_and_other_saves_are_explained(kit, tmp_path):
    path = tmp_path / "model"
    with pytest.raises(FileNotFoundError):
        kit.Model.load(path)
    kit.Model(model=kit.mlp(4, 3)).save(path)
    with pytest.raises(DataError, match=f"holds a spark_dl_ml.{kit.Model.__name__}"):
        kit.Estimator.load(path)
    weights = path / kit.WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(DataError, match=f"{kit.WEIGHTS_FILE} is damaged"):
        kit.Model.load(path)
    weights.unlink()
    with pytest.raises(DataError, match=f"{kit.WEIGHTS_FILE} is missing"):
        kit.Model.load(path)
    edit_metadata(path, formatVersion=4)
    with pytest.raises(DataError, match="format version 4.*Upgrade"):
        kit.Model.load(path)


@pytest.mark.usefixtures("spark")
def test_under_another_python_weights_go_into_a_given_network(kit, tmp_path):
    saved, path = kit.with_code_by_value(seed=1), tmp_path / "model"
    kit.Model(model=saved).save(path)
    edit_metadata(path, pythonVersion="3.2")
    with pytest.raises(ConfigError, match=r"Python 3\.2.*load\(path, model=net\)"):
        kit.Model.load(path)
    with pytest.raises(ConfigError, match="does not match the saved weights"):
        kit.Model.load(path, model=kit.mlp(4, 5, 3))
    given = kit.with_code_by_value(seed=2)
    loaded = kit.Model.load(path, model=given)
    assert_same_weights(kit.weights(loaded.getModel()), kit.weights(saved), 0)
    assert not np.allclose(kit.weights(given)[0], kit.weights(saved)[0])


@pytest.mark.any_backend
@pytest.mark.any_spark
def test_format_version_1_loads(spark, kit):
    """The fixture is never made again: it stands for the models that users have saved."""
    model = kit.Model.load(FIXTURES / f"{kit.NAME}_model_v1")
    expected = json.loads((FIXTURES / f"{kit.NAME}_model_v1.json").read_text())
    scored = model.transform(frame(spark, x=blobs(3)[0]))
    np.testing.assert_allclose(values(scored, "probability"), expected["probability"], atol=1e-5)
    assert scored.schema["guess"].metadata["ml_attr"]["vals"] == ["ant", "bee", "cat"]
    assert model.history == expected["history"]


@pytest.mark.one_framework
@pytest.mark.usefixtures("spark")
def test_format_version_2_loads(kit):
    """Its preprocess negates x, and its predictStep weighs that by 1 and 10."""
    scored = kit.Model.load(FIXTURES / "torch_model_v2").predict(
        pd.DataFrame({"x": [[1.0, 2.0], [4.0, 0.0]]})
    )
    assert scored["total"].tolist() == [[-21], [-4]]


@pytest.mark.one_framework
@pytest.mark.usefixtures("spark")
def test_format_version_2_loads_weights_in_parts(kit):
    """One part has the weights 1 and 10, and the other the bias 100."""
    model = kit.Model.load(FIXTURES / "torch_model_in_parts_v2")
    scored = model.predict(pd.DataFrame({"features": [[1.0, 2.0]]}))
    assert scored["prediction"].tolist() == [121]


@pytest.fixture
def small_disk(tmp_path):
    """A mount point with 1 MiB."""
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.one_framework
@pytest.mark.any_spark
@pytest.mark.usefixtures("spark")
def test_a_mount_point_gets_the_new_model_or_keeps_the_old(kit, small_disk):
    for seed in (0, 1):
        kit.Model(model=kit.mlp(4, 3, seed=seed)).write().overwrite().save(small_disk)
    saved = set(small_disk.iterdir())
    with pytest.raises(OSError, match="Cannot save to .*No space left"):
        kit.Model(model=kit.mlp(4, 100_000)).write().overwrite().save(small_disk)
    assert set(small_disk.iterdir()) == saved
    found = kit.weights(kit.Model.load(small_disk).getModel())
    assert_same_weights(found, kit.weights(kit.mlp(4, 3, seed=1)), 0)


@pytest.mark.one_framework
@pytest.mark.usefixtures("spark")
def test_a_rename_that_fails_halfway_is_undone(kit, tmp_path, monkeypatch):
    def with_one_missing(self, moves):
        rename_all(self, [*moves[:-1], (self._new_path(str(tmp_path / "none")), moves[-1][1])])

    kit.Model(model=kit.mlp(4, 3), threshold=0.1).save(tmp_path / "model")
    saved, rename_all = set(tmp_path.rglob("*")), folders._ThroughHadoop._rename_all
    monkeypatch.setattr(folders._ThroughHadoop, "_rename_all", with_one_missing)
    with pytest.raises(OSError, match="Cannot save to"):
        kit.Model(model=kit.mlp(4, 5)).write().overwrite().save(tmp_path / "model")
    assert set(tmp_path.rglob("*")) == saved
    assert kit.Model.load(tmp_path / "model").getThreshold() == 0.1


@pytest.mark.slow_on_keras
def test_a_checkpoint_on_a_full_disk_says_so_and_leaves_no_part(rows, kit, estimator, small_disk):
    with pytest.raises(ConfigError, match="checkpointPath.*It is full"):
        estimator(model=kit.mlp(4, 30_000, 3), checkpointPath=small_disk).fit(rows)
    assert not list(small_disk.glob("epoch*"))


@pytest.mark.one_framework
@pytest.mark.usefixtures("spark")
def test_a_value_that_an_earlier_release_took_still_loads(kit, tmp_path):
    kit.Estimator().save(tmp_path / "net")
    edit_metadata(tmp_path / "net", paramMap={"memoryLimit": 4})
    assert kit.Estimator.load(tmp_path / "net").getMemoryLimit() == 4

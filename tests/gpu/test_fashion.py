import numpy as np
import pytest
from PIL import Image
from pyspark.sql import functions
from torch import nn

from benchmarks import fashion
from spark_dl_ml import TorchEstimator
from spark_dl_ml.preprocess import DecodeImages
from tests import simulated_gpu
from tests.dataframes import softmax, values
from tests.kits.torch_kit import predict

# The simulated GPU computes on one core.
TRAIN, TEST, ACCURACY = (2000, 300, 0.75) if simulated_gpu.IS_ON else (20_000, 2000, 0.87)


def files(spark, folder, split, count):
    """A PNG for each picture, in a folder for each class."""
    pixels, labels = fashion.arrays(split)
    for index in range(count):
        (place := folder / split / f"label={labels[index]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index].reshape(28, 28)).save(place / f"{index}.png")
    return spark.read.format("binaryFile").load(str(folder / split))


def network(num_classes):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, num_classes)),
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not fashion.FOLDER.exists(), reason=fashion.MISSING)
def test_image_files_train_and_score_on_a_gpu(spark, tmp_path):
    train, test = files(spark, tmp_path, "train", TRAIN), files(spark, tmp_path, "t10k", TEST)
    net = TorchEstimator(model=network, loss="cross_entropy", featuresCol="content", device="cuda")
    net.setParams(preprocess=DecodeImages(28, 0.3, 0.35, channels=1), batchSize=64, epochs=8)
    model = net.setLearningRate(0.003).fit(train.coalesce(2))

    index = functions.regexp_extract("path", r"(\d+)\.png", 1).cast("int")
    scored = model.setDevice("cuda").transform(test.coalesce(2)).cache().orderBy(index)
    pixels, labels = (each[:TEST] for each in fashion.arrays("t10k"))
    x = (pixels.reshape(-1, 1, 28, 28) / np.float32(255) - 0.3) / 0.35
    expected = softmax(predict(model.getModel(), x))
    np.testing.assert_allclose(values(scored, "probability"), expected, atol=0.01)
    accuracy = np.mean(values(scored, "prediction") == labels)
    print(f"Test accuracy: {accuracy:.3f}")
    assert accuracy > ACCURACY

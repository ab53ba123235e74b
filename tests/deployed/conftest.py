import os

import pytest

from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.deployed.hosts import Hosts


@pytest.fixture(scope="session")
def hosts():
    if not (running := Hosts.running()):
        pytest.skip("needs `ip netns`, from iproute2, and the right to make network namespaces")
    del os.environ["SPARK_LOCAL_IP"]
    return running


@pytest.fixture
def df(spark):
    x, y = blobs()
    return frame(spark, features=x, label=y)


@pytest.fixture
def check_fit(df, kit, estimator):
    """Fits on two workers, and compares the weights and the scores with plain training's."""

    def check(**params):
        x, y = blobs()
        net = estimator(numWorkers=2, optimizer="sgd", learningRate=0.5, epochs=3, **params)
        model = net.fit(df)
        plain = kit.train_plainly(kit.mlp(4, 8, 3), x, y, rate=0.5, epochs=3)
        assert_same_weights(kit.weights(model.getModel()), plain)
        expected = softmax(kit.predict(model.getModel(), x))
        assert values(model.transform(df), "probability") == pytest.approx(expected, abs=1e-5)
        return model

    return check

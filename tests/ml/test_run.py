"""`run`, around training loops that know nothing of this package."""

import os
import time

import numpy as np
import pytest

from spark_dl_ml import ConfigError, DataError, TrainingError, run
from spark_dl_ml.preprocess import Tokenize
from tests import own_loops
from tests.dataframes import assert_same_weights, frame

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["ddp", "lightning"])
def test_a_torch_loop_takes_the_steps_of_one_process(loop):
    pytest.importorskip({"ddp": "torch"}.get(loop, loop))
    results = run(getattr(own_loops, loop), kwargs={"steps": 3}, numWorkers=2, device="cpu")
    assert_same_weights(results, [own_loops.by_hand(steps=3)] * 2)


@pytest.mark.slow
@pytest.mark.keras
def test_a_multi_worker_strategy_of_tensorflow_takes_the_steps_of_one_process():
    pytest.importorskip("tensorflow")
    results = run(own_loops.mirrored, (3,), numWorkers=2, device="cpu", framework="tensorflow")
    assert_same_weights(results, [own_loops.by_hand(steps=3)] * 2)


def test_output_arrives_while_it_runs_and_a_large_result_whole(capfd, tmp_path, monkeypatch):
    def talk():
        os.system("echo from a subprocess >&2")
        while not (tmp_path / "heard").exists():
            time.sleep(0.05)
        return np.arange(1_000_000), os.environ["TF_CONFIG"]

    def hear(line, **_):
        (tmp_path / "heard").write_text(line)

    monkeypatch.setattr("spark_dl_ml._ml.run.print", hear, raising=False)
    ((numbers, config),) = run(talk, framework="tensorflow", timeout=60)
    assert (tmp_path / "heard").read_text() == "[rank 0] from a subprocess"
    assert (numbers == np.arange(1_000_000)).all()
    assert '"index": 0' in config


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: {}["key"], "KeyError"),
        pytest.param(lambda: os._exit(7), "status 7", marks=pytest.mark.slow),
    ],
)
def test_a_failure_names_its_rank_and_stops_the_others(fault, words):
    def work():
        return fault() if '"index": 1' in os.environ["TF_CONFIG"] else time.sleep(600)

    with pytest.raises(TrainingError, match=words) as caught:
        run(work, numWorkers=2, framework="tensorflow")
    assert caught.value.rank == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"fn": 3}, "fn must be"),
        ({"framework": "tensorflo"}, "Did you mean 'tensorflow'"),
        ({"numWorkers": 0}, "numWorkers cannot be 0"),
        ({"numWorkers": 3}, "only 2"),
        ({"networkInterface": "nowhere9"}, "'nowhere9'.*'lo"),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(ConfigError, match=words):
        run(**{"fn": print} | arguments)


@pytest.mark.heavy
def test_ddp_gets_every_row_once_an_epoch_and_unequal_ranks_do_not_hang(spark):
    x = np.random.default_rng(0).normal(size=(13, 3))
    y, names = x @ [1, 2, 3], list(map(str, range(13)))
    rows = frame(spark, [0, 12, 1], x=x, y=y, id=np.arange(13), name=names)
    results = run(
        own_loops.ddp_on_batches, (2,), numWorkers=2, device="cpu", data=rows, batchSize=4
    )

    weights, epochs = np.zeros(3), list(zip(*(seen for _, seen in results), strict=True))
    for first, second in epochs:
        assert sorted(np.concatenate(first + second)) == list(range(13))
        assert [len(each) for each in first + second] == [2, 2, 3, 2, 2, 2]
        for parts in zip(first, second, strict=True):
            weights = weights - 0.1 * sum(x[p].T @ (x[p] @ weights - y[p]) / len(p) for p in parts)
    assert epochs[0] != epochs[1]
    assert_same_weights([each for each, _ in results], [weights] * 2)


@pytest.mark.slow
def test_hugging_faces_trainer_takes_the_steps_of_one_process(spark, tmp_path):
    lm = pytest.importorskip("tests.language_models")
    network, tokenize = lm.with_lora(), Tokenize(lm.GPT2, labels="causal")
    rows = frame(spark, text=lm.TEXTS)
    options = {"data": rows, "batchSize": 3, "preprocess": tokenize, "shuffle": False}
    results = run(own_loops.hugging_face, (network, str(tmp_path)), numWorkers=2, **options)
    parts = (tokenize(texts).items() for texts in (lm.TEXTS[:3], lm.TEXTS[3:]))
    batches = [{key: lm.torch.tensor(values) for key, values in part} for part in parts]
    alone = own_loops.hugging_face(batches, network, str(tmp_path))
    for found in results:
        assert_same_weights(found, alone)


def test_rows_that_cannot_feed_every_rank_are_refused(spark):
    with pytest.raises(ConfigError, match="batchSize is for the rows in data"):
        run(print, batchSize=3)
    with pytest.raises(ConfigError, match="batchSize is 1"):
        run(print, data=spark.range(9), batchSize=1, numWorkers=2)
    with pytest.raises(DataError, match="there are 1"):
        run(print, data=spark.range(1), numWorkers=2)

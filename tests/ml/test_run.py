"""`run`, around training loops that know nothing of this package."""

import os
import time

import numpy as np
import pytest

from spark_dl_ml import ConfigError, TrainingError, run
from tests import own_loops
from tests.frames import assert_same_weights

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


@pytest.mark.parametrize(
    ("fault", "words"), [(lambda: {}["key"], "KeyError"), (lambda: os._exit(7), "status 7")]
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

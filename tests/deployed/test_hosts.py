"""On a standalone cluster whose workers are separate hosts. See `hosts.py`."""

import os
import signal
import threading

import psutil
import pytest

from spark_dl_ml import ConfigError, run
from tests import own_loops
from tests.dataframes import assert_same_weights, wait_for
from tests.deployed.hosts import SETTINGS
from tests.deployed.sessions import session
from tests.faults import Diary


@pytest.fixture(scope="module")
def spark(hosts):
    with session(SETTINGS) as spark:
        yield spark


@pytest.fixture(autouse=True)
def nothing_is_left(hosts):
    yield
    wait_for(lambda: not hosts.leftovers())


@pytest.mark.slow_on_keras
def test_a_fit_needs_no_shared_folder_and_no_name_look_up(check_fit, hosts, kit, capfd):
    def look(**_):
        assert not os.listdir(hosts.root / "master")

    before = hosts.bytes_sent("worker1", "fast")
    check_fit(verbose=2, callbacks=[kit.after_epoch(look)])
    assert "epoch 2: loss" in capfd.readouterr().err
    assert hosts.bytes_sent("worker1", "fast") < before + 2000


@pytest.mark.slow
@pytest.mark.one_framework
def test_network_interface_chooses_the_network(check_fit, hosts, df, estimator):
    before = hosts.bytes_sent("worker1", "fast")
    check_fit(networkInterface="fast", storePath=hosts.shared)
    assert hosts.bytes_sent("worker1", "fast") > before + 5000
    with pytest.raises(ConfigError, match="'fats'.*'eth' .10.200.*'fast' .10.201.*Did you mean"):
        estimator(networkInterface="fats").fit(df)


@pytest.mark.slow
@pytest.mark.one_framework
@pytest.mark.parametrize("param", ["storePath", "checkpointPath"])
def test_a_folder_that_only_the_driver_has_is_named(df, estimator, tmp_path, param):
    with pytest.raises(ConfigError, match=f"from a worker, {param}.*all executors"):
        estimator(**{param: tmp_path}).fit(df)


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
def test_run_connects_the_hosts():
    results = run(own_loops.ddp, (3,), numWorkers=2)
    assert_same_weights(results, [own_loops.by_hand(3)] * 2)


@pytest.mark.slow
def test_a_killed_executor_is_replaced(check_fit, hosts, kit):
    folder = hosts.shared / f"killed-{kit.NAME}"
    folder.mkdir()
    diary = Diary(folder)

    def kill_executor(rank, epoch, **_):
        if (rank, epoch) == (0, 2) and not (folder / "done").exists():
            (folder / "done").touch()
            next(each for each in psutil.Process().parents() if each.name() == "java").kill()
            signal.pause()

    with pytest.warns(UserWarning, match="Training restarts"):
        check_fit(storePath=folder, callbacks=list(map(kit.after_epoch, [kill_executor, diary])))
    assert diary.read() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.one_framework
def test_with_a_host_cut_off_the_other_finishes_alone(check_fit, hosts, kit):
    folder = hosts.shared / "cut"
    folder.mkdir()

    def wait_to_be_cut(epoch, **_):
        if epoch == 2:
            (folder / "ready").touch()
            wait_for((folder / "cut").exists)

    def cut():
        wait_for((folder / "ready").exists)
        hosts.link("worker2", "down")
        (folder / "cut").touch()

    threading.Thread(target=cut, daemon=True).start()
    try:
        with pytest.warns(UserWarning, match="restarts on 1 worker"):
            check_fit(
                checkpointPath=folder, timeout=15, callbacks=[kit.after_epoch(wait_to_be_cut)]
            )
    finally:
        hosts.link("worker2", "up")

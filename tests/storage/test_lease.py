"""The lease on `checkpointPath` outlasts the workers."""

import os
import signal
import time

import psutil
import pytest

from spark_dl_ml._storage.store import FileStore


@pytest.mark.heavy
@pytest.mark.one_framework
def test_after_ctrl_c_the_lease_goes_last(df, kit, estimator, tmp_path, monkeypatch):
    def interrupt(**_):
        worker.write_text(str(os.getpid()))
        os.kill(driver, signal.SIGINT)
        time.sleep(500)

    def note(store, names):
        if any(name.startswith("_running-") for name in names):
            pid = int(worker.read_text())
            running.append(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie")
        discard(store, names)

    driver, worker, running, discard = os.getpid(), tmp_path / "worker", [], FileStore.discard
    monkeypatch.setattr(FileStore, "discard", note)
    net = estimator(checkpointPath=tmp_path / "kept", callbacks=[kit.after_epoch(interrupt)])
    with pytest.raises(KeyboardInterrupt):
        net.fit(df)
    assert running == [False]
    assert not list(tmp_path.glob("kept/_running-*"))

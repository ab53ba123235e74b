"""Who may read what a fit writes on a disk."""

import os
import stat

import pytest

from spark_dl_ml._ml.fit.transport import SharedStore
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore, temporary_store

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("exists", [False, True])
def test_rows_weights_and_checkpoints_are_private(
    rows, kit, estimator, tmp_path, monkeypatch, exists
):
    def note(*arguments):
        results = launch(*arguments)
        modes.update({each: mode(each) for each in tmp_path.glob("*/**/*")})
        return results

    modes, launch, checkpoints = {}, SharedStore.launch, tmp_path / "checkpoints"
    monkeypatch.setattr(SharedStore, "launch", note)
    if exists:
        checkpoints.mkdir()
    estimator(storePath=tmp_path / "store", checkpointPath=checkpoints).fit(rows)
    assert {".parquet", ".checkpoint"} <= {each.suffix for each in modes}
    assert sum(each.name.endswith(kit.WEIGHTS_FILE) for each in modes) == 2
    assert set(modes.values()) == {0o700, 0o600}
    assert mode(checkpoints) == (0o755 if exists else 0o700)


@pytest.mark.parametrize(("umask", "folder", "file"), [(0o002, 0o770, 0o660), (0, 0o777, 0o666)])
def test_executors_of_another_user_read_where_they_may_write(tmp_path, umask, folder, file):
    os.umask(umask)
    with temporary_store(Location.of(str(tmp_path), {})) as store:
        store.write({"rows": b"1"})
        assert (mode(store.location.path), mode(f"{store.location.path}/rows")) == (folder, file)


def test_a_folders_owner_reads_what_another_user_writes_there(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    FileStore(Location.of(str(tmp_path), {})).write({"checkpoint": b"1"})
    assert mode(tmp_path / "checkpoint") == 0o644

"""The report of `doctor`."""

import pyarrow as pa
import pytest

from spark_dl_ml import doctor
from spark_dl_ml._storage.store import FileStore

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.any_spark
def test_a_healthy_cluster(capsys, tmp_path):
    doctor(storePath=tmp_path)
    report = capsys.readouterr().out
    assert report.count(f"pyarrow {pa.__version__}") == 3
    assert "Slots: 2. Cores of an executor: 2." in report
    assert report.count("Reaches the others: yes; the driver: yes; the store: yes.") == 2
    assert report.endswith("No problems found.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"numWorkers": 3}, "Lower numWorkers"),
        pytest.param(
            {"networkInterface": "nosuch0"}, "networkInterface is 'nosuch0'", marks=pytest.mark.slow
        ),
        pytest.param(
            {"storePath": "memory://x", "storageOptions": {"key": "SECRET"}},
            "from a worker",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_problem_comes_with_its_setting(capsys, arguments, advice):
    doctor(**arguments)
    report = capsys.readouterr().out
    assert advice in report.partition("Problems:")[2]
    assert "SECRET" not in report


def test_a_store_that_a_worker_sees_but_cannot_write_to(capsys, tmp_path, monkeypatch):
    def obstruct(store, files):
        write(store, files)
        store.make_folder("worker-0.unfinished")  # Modes would not stop a test that runs as root.

    write = FileStore.write
    monkeypatch.setattr(FileStore, "write", obstruct)
    doctor(storePath=tmp_path, numWorkers=1)
    found, _, problems = capsys.readouterr().out.partition("Problems:")
    assert "the store: NO" in found
    assert "Cannot write to storePath" in problems

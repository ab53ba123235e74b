"""Which files of a folder hold its rows."""

import json

import pytest

from spark_dl_ml import DataError
from spark_dl_ml._storage.dataset import data_files, expand_glob, list_files
from spark_dl_ml._storage.locations import Location


def found(root, files, folder=""):
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "x")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    location = Location.of(str(root / folder), {})
    return [name.lstrip("/") for name in data_files(location, list_files(location))]


def commit(added, removed=()):
    return json.dumps({"added": added, "removed": list(removed)})


@pytest.mark.parametrize(
    ("files", "folder", "words"),
    [
        (["_delta_log/0.json", "day=1/a"], "", "a Delta table"),
        (["_delta_log/0.json", "day=1/hour=2/a"], "day=1/hour=2", "a Delta table or a part"),
        ([".hoodie/hoodie.properties", "day=1/a"], "day=1", "a Hudi table"),
        (["metadata/v1.metadata.json", "data/a"], "", "an Iceberg table"),
        (["metadata/v1.metadata.json", "data/day=1/a"], "data/day=1", "an Iceberg table"),
        (["a", "backup/a"], "", "such as 'backup/a'"),
        (["day=1/a", "old/a"], "", "such as 'old/a'"),
        (["day=1/a", "day=1/old/a"], "", "such as 'day=1/old/a'"),
        ({"_started_7": "", "part-tid-7-a": "x"}, "", "such as 'part-tid-7-a'"),
        ({"_committed_7": commit(["b"], ["a"]), "a": "x", "b": "x"}, "", "such as 'a'"),
        ({"_committed_7": commit(["p-tid-7-a"]), "p-tid-7-a": "x", "p-tid-7-b": "x"}, "", "7-b'"),
        ({"_committed_7": "", "a": "x"}, "", "such as '_committed_7'"),
    ],
)
def test_a_folder_whose_files_are_not_its_rows_is_refused(tmp_path, files, folder, words):
    with pytest.raises(DataError, match=f"{words}.*Read it with Spark"):
        found(tmp_path, files, folder)


def test_a_clean_commit_and_a_folder_that_is_merely_named_data_are_read(tmp_path):
    files = {"_started_7": "", "_committed_7": commit(["p-tid-7-a"], ["gone"]), "p-tid-7-a": "x"}
    files = {f"data/{name}": content for name, content in files.items()}
    others = {"metadata/notes.json": "x", "data/b._COPYING_": "x"}
    assert found(tmp_path, files | others, "data") == ["p-tid-7-a"]


def test_subfolders_that_are_no_partitions_are_refused_unless_a_glob_names_them(tmp_path):
    with pytest.raises(DataError, match=r"no partitions, as for 'test/a'.*'/\*'"):
        found(tmp_path, ["test/a", "train/a"])
    assert found(tmp_path, [], "train") == ["a"]
    assert expand_glob(Location.of(f"{tmp_path}/*", {}))[1] == ["/test/a", "/train/a"]


def test_a_streams_log_counts_from_its_last_compaction(tmp_path):
    def log(*names):
        return "\n".join(["v1", *(json.dumps({"path": f"file:///old/{n}"}) for n in names)])

    logs = {"8": log("expired"), "9.compact": log("a"), "10": log("b"), ".11.tmp": log("c")}
    files = {f"_spark_metadata/{name}": text for name, text in logs.items()}
    assert found(tmp_path, files | dict.fromkeys(["a", "b", "c", "expired"], "x")) == ["a", "b"]

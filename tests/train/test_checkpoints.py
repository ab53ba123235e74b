import pytest

from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.checkpoints import Checkpoint, CheckpointFolder


@pytest.mark.parametrize("lost", ["nothing", "a part", "a byte"])
def test_fewer_workers_always_find_the_start_of_an_epoch(tmp_path, lost):
    store = FileStore(Location.of(str(tmp_path), {}))
    two, one = (CheckpointFolder(store=store, layout={"workers": n}) for n in (2, 1))
    (tmp_path / "notes.txt").touch()
    written = [Checkpoint(*at, "a", 2) for at in [(1, 0), (1, 5), (2, 0), (2, 5), (2, 9), (3, 0)]]
    for before, checkpoint in zip([None, *written], written, strict=False):
        for part in range(2):
            two.write(checkpoint, part, lambda stream: stream.write(b"state"))
        two.prune(checkpoint, before)
    assert len(list(tmp_path.iterdir())) == 3 * 2 + 1

    last = tmp_path / written[-1].names[1]
    if lost == "a part":
        last.unlink()
    elif lost == "a byte":
        last.write_bytes(last.read_bytes().replace(b"state", b"stale"))
    expected = [(3, 0), (3, 0)] if lost == "nothing" else [(2, 9), (2, 0)]
    assert [each.latest().position for each in (two, one)] == expected

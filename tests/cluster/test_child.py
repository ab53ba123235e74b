import os
from functools import partial

import pyarrow as pa
import pytest

from spark_dl_ml._cluster.child import in_child
from spark_dl_ml._cluster.rank import Resources
from spark_dl_ml._core.features import Features
from spark_dl_ml._core.framework import load_framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.runner import Member, open_runner
from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import PeerLost


def test_a_child_keeps_its_state_survives_an_error_and_ends_with_the_block():
    with in_child([os.getpid, os.getpid].pop) as pop:
        assert [pop(), pop()] == [os.getpid] * 2
        with pytest.raises(Exception, match="empty list") as caught:
            pop()
    assert type(caught.value).__name__ == "IndexError"
    with in_child(os.getpid) as getpid:
        pid = getpid()
    assert not os.path.exists(f"/proc/{pid}")


def test_a_child_that_dies_is_reported():
    with in_child(os._exit) as end, pytest.raises(PeerLost, match="status 3"):
        end(3)


def test_a_worker_that_is_tied_to_another_device_scores_in_a_child(kit, monkeypatch):
    framework = load_framework(kit.NAME)
    member = Member(
        framework=framework.name,
        variant=framework.variant,
        network_id=f"tied-{kit.NAME}",
        fetch=partial(framework.pack, kit.scale(1), {}),
        features=Features(
            ((Column(name="x", key="x", kind="scalar", dtype="float32"),),), None, None
        ),
        heads=(Head(key="0", shape=(1,), task="regression"),),
        batch_size=None,
        drops_invalid=False,
        device="cpu",
        precision="fp32",
        gpu_fast_paths=False,
    )
    monkeypatch.setattr(framework, "claim", lambda gpu, cores: False)
    monkeypatch.setattr(framework, "load", lambda *_: pytest.fail("It was loaded here."))
    with open_runner(member, Resources(cores=1, gpu_address=None, local=True), 0) as predict:
        for rows in ([1.0, 2.0], [3.0]):
            (output,) = predict(pa.RecordBatch.from_pydict({"x": rows})).outputs.values()
            assert output.ravel().tolist() == rows

"""Which GPU a task takes. None of this needs one."""

import socket
import uuid
from contextlib import ExitStack
from itertools import permutations
from unittest.mock import Mock

import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.rendezvous import RankTask
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker import rank as network
from spark_dl_ml._worker.rank import Rank, Resources
from tests.tables import HERE


@pytest.fixture
def see(monkeypatch):
    """Sets the visible GPUs, on a machine that has four."""
    monkeypatch.setattr(gpus, "_installed", lambda: ("GPU-a", "GPU-b", "GPU-c", "GPU-d"))
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    return lambda names: names is None or monkeypatch.setenv(gpus.VISIBLE, names)


@pytest.mark.parametrize(
    ("device", "assigned", "local", "visible", "expected"),
    [
        ("auto", "2", False, None, ["GPU-c"]),
        ("auto", "5", False, "4,5", ["5"]),
        ("auto", "1", False, "4,5", ["5"]),
        ("auto", "0", False, "GPU-d", ["GPU-d"]),
        ("auto", None, False, None, []),
        ("auto", None, True, "1, 2", ["1", "2"]),
        ("auto", None, True, "", []),
        ("auto", None, True, "-1", []),
        ("cuda", None, False, "3", ["3"]),
        ("cpu", "0", True, None, []),
    ],
)
def test_the_gpus_that_a_task_may_use(see, device, assigned, local, visible, expected):
    see(visible)
    assert Resources(cores=1, gpu_address=assigned, local=local).usable_gpus(device) == expected


def test_two_addresses_never_mean_one_gpu(see):
    """Whether Spark's addresses are the machine's numbers or positions among the visible ones."""
    for count in (1, 2, 3):
        for names in permutations("0123", count):
            see(",".join(names))
            assert tuple(map(gpus.from_address, names)) == names
            assert {gpus.from_address(str(position)) for position in range(count)} == set(names)


def test_a_gpu_that_is_not_there_is_an_error(see):
    see("4,5")
    with pytest.raises(ConfigError, match="GPU '3'.*'4', '5'"):
        Resources(cores=1, gpu_address="3", local=False).usable_gpus("auto")
    see("")
    with pytest.raises(ConfigError, match="no GPU"):
        Resources(cores=1, gpu_address=None, local=False).usable_gpus("cuda")


def test_a_slice_of_a_card_is_taken_as_it_is_named(see):
    task = Resources(cores=1, gpu_address="MIG-x", local=False)
    for visible in (None, "0", "MIG-y,MIG-x"):
        see(visible)
        assert task.usable_gpus("auto") == ["MIG-x"]
    see("MIG-y")
    with pytest.raises(ConfigError, match="GPU 'MIG-x'"):
        task.usable_gpus("auto")


@pytest.mark.parametrize(("names", "own"), [(["MIG-x", "MIG-y"], False), (["0", "GPU-b"], True)])
def test_only_whole_cards_are_for_nccl(see, names, own):
    placement = Placement(2, "auto", None, 9)
    task = RankTask(main=print, placement=placement, resources=print)
    # The other rank says of its GPU what this one would.
    meeting = Mock(all_gather=lambda said: [said, [*said[:2], gpus.whole_card(names[1]), 1]])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        given = {"resources": HERE, "slot": gpus.Slot(names[0]), "listener": listener}
        rank = Rank(index=0, world=2, timeout=9, secret="", send=print, **given)
        assert task._meet(rank, meeting).own_gpus is own


def test_a_gpu_is_the_same_by_number_and_by_uuid(see):
    assert gpus.identity("1") == gpus.identity("GPU-b") != gpus.identity("2")


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([(0, 2), (1, 2)], [(0, 0), (1, 0)]),
        ([(0, 3), (1, 3), (2, 3)], [(0, 0), (1, 0), (0, 1)]),
        ([(0, 1), (0, 1), (0, 1)], [(0, 0), (1, 0), (0, 1)]),
        ([(0, 1), (1, 2), (0, 2)], [(0, 0), (1, 0), (0, 1)]),
    ],
    ids=["one_each", "too_few", "trials", "a_fit_beside_a_trial"],
)
def test_ranks_on_a_machine_spread_over_its_two_gpus(ranks, expected):
    names = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
    with ExitStack() as stack:
        slots = [stack.enter_context(gpus.take_slot(names, *rank)) for rank in ranks]
        assert [(names.index(slot.gpu), slot.number) for slot in slots] == expected
    with gpus.take_slot(names) as slot:
        assert slot == gpus.Slot(names[0], 0)


def test_nccl_gets_the_interface_as_a_whole_name():
    settings = network.interface_settings("eth1")
    assert settings == {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "=eth1"}


def test_a_cpu_build_on_a_gpu_is_named_with_what_to_install():
    said = []
    assert gpus.confirm(True, "cuda", "torch", said.append)
    assert not gpus.confirm(False, "auto", "tensorflow", said.append)
    assert len(said) == 1
    assert said[0].endswith("pip install 'tensorflow[and-cuda]'")
    with pytest.raises(ConfigError, match="finds no GPU.*pip install torch"):
        gpus.confirm(False, "cuda", "torch", said.append)

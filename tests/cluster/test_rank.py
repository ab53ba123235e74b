import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._cluster.rank import Resources


@pytest.mark.parametrize(
    ("device", "assigned", "local", "visible", "count", "expected"),
    [
        ("auto", "2", False, None, 4, 2),
        ("auto", "5", False, "4,5", 2, 1),
        ("auto", "1", False, "4,5", 2, 1),
        ("auto", None, False, None, 4, None),
        ("auto", None, True, None, 2, 1),
        ("auto", None, True, None, 0, None),
        ("cuda", None, False, None, 1, 0),
        ("cpu", "0", True, None, 1, None),
    ],
)
def test_the_choice_of_gpu(monkeypatch, device, assigned, local, visible, count, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    resources = Resources(cores=1, gpu_address=assigned, local=local)
    assert resources.choose_gpu(device, lambda: count, turn=3) == expected


def test_an_assigned_gpu_that_is_not_visible_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(ConfigError, match="GPU '3'.*'4', '5'"):
        Resources(cores=1, gpu_address="3", local=False).choose_gpu("auto", lambda: 2, turn=0)


def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(ConfigError, match="no GPU"):
        Resources(cores=1, gpu_address=None, local=False).choose_gpu("cuda", lambda: 0, turn=0)

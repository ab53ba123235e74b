"""Weights that no process should hold: on disk on the driver, and in parts wherever they go."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from spark_dl_ml import Callback, TorchEstimator, TorchModel
from spark_dl_ml._cluster import broadcast
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._torch import packing, weight_files
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.spilling import spilling
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.kits import torch_kit as kit
from tests.tables import table
from tests.torch.strategies.spreading import Net, assert_as_ddp, awkward_rows, demanding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def peak_mib():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def restart_peak():
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib()


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return " ".join(line.split()[5:])
    raise LookupError(tensor)


def large():
    """512 MiB, frozen but for its ends."""
    middle = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(128))).requires_grad_(False)
    for layer in middle:
        layer.weight.mul_(3**0.5)
    return nn.Sequential(nn.Linear(4, 1024), *middle, nn.Linear(1024, 3))


class NotesPeak(Callback):
    def __init__(self, folder):
        self.folder = folder

    def onTrainEnd(self, state):
        (self.folder / f"peak-{state.rank}").write_text(str(peak_mib()))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
def test_no_process_holds_them_through_fit_save_and_load(spark, tmp_path, strategy):
    x, y = blobs(8)
    rows = frame(spark, features=x, label=y)
    net = TorchEstimator(model=kit.mlp(4, 8, 3), loss="cross_entropy", optimizer="sgd", epochs=1)
    net.setParams(numWorkers=2, strategy=strategy, accumulationSteps=2, device="cpu", verbose=0)
    net.setCallbacks([NotesPeak(tmp_path)]).fit(rows)
    idle, before = float((tmp_path / "peak-0").read_text()), restart_peak()
    net.setModel(large).fit(rows).save(tmp_path / "model")
    model = TorchModel.load(tmp_path / "model")
    assert peak_mib() - before < 256
    assert all(float(each.read_text()) - idle < 400 for each in tmp_path.glob("peak-*"))
    assert len(list((tmp_path / "model").glob("weights-*.safetensors"))) > 3

    expected = net.setParams(strategy="ddp", numWorkers=1).fit(rows).getModel()
    assert mapped_file(model.getModel()[5].weight).endswith(".safetensors (deleted)")
    assert_same_weights(kit.weights(model.getModel()), kit.weights(expected), 1e-4)
    found = values(model.transform(rows), "probability")
    np.testing.assert_allclose(found, softmax(kit.predict(expected, x)), atol=1e-4)


def initialized_in_many_ways():
    network = nn.Sequential(nn.Linear(300, 300), nn.Embedding(400, 300), nn.LSTM(300, 100))
    nn.init.orthogonal_(network[0].weight)
    network[1].weight.data = torch.from_numpy(np.eye(400, 300)).float() / network[0].weight.norm()
    layer = nn.TransformerEncoderLayer(300, 2, 300, batch_first=True)
    return network.extend([nn.TransformerEncoder(layer, 2), nn.Linear(300, 300).double()])


def test_a_network_on_disk_has_the_weights_of_one_in_memory():
    torch.manual_seed(0)
    expected = initialized_in_many_ways()
    torch.manual_seed(0)
    with spilling():
        found = packing.duplicate(initialized_in_many_ways())
    assert_same_weights(kit.weights(found), kit.weights(expected), 0)
    for parameter in found.parameters():
        assert ("spark-dl-ml-" in mapped_file(parameter)) == (parameter.nbytes >= 1 << 18)
    name = mapped_file(found[0].weight)
    del found, parameter
    gc.collect()
    assert name.endswith("(deleted)")
    assert name not in Path("/proc/self/maps").read_text()


@pytest.mark.heavy
def test_a_hugging_face_folder_is_read_without_being_held(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=24, vocab_size=100, **sizes)  # 384 MiB
    with spilling():
        saved = transformers.LlamaModel(config)
    saved.save_pretrained(tmp_path)
    os.sync()
    before = restart_peak()
    with spilling():
        loaded = packing.duplicate(transformers.AutoModel.from_pretrained(tmp_path))
    assert peak_mib() - before < 192
    assert all(map(torch.equal, loaded.parameters(), saved.parameters()))


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.filterwarnings("ignore:strategy does nothing")
def test_seeded_initial_weights_do_not_depend_on_the_workers(workers):
    def network():
        return nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 3))

    x, y = blobs(8)
    net = TorchEstimator(model=network, loss="cross_entropy", optimizer="sgd", learningRate=1e-30)
    net.setParams(epochs=1, seed=5, verbose=0, device="cpu")
    expected = net.fit(table(features=x, label=y))
    found = net.setParams(strategy="fsdp", numWorkers=workers).fit(table(features=x, label=y))
    assert_same_weights(kit.weights(found.getModel()), kit.weights(expected.getModel()), 0)


class Remembers(Net):
    """Reaches a frozen weight through a list, in which splitting does not replace it."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.arange(3.0), requires_grad=False)
        self.kept = [self.shift]

    def forward(self, x):
        return super().forward(x) + self.kept[0]


@pytest.mark.heavy
def test_a_weight_that_splitting_leaves_behind_has_its_values():
    net, rows = demanding(model=Remembers, epochs=1), awkward_rows()
    assert_as_ddp(net.copy().setStrategy("fsdp").fit(rows), net.fit(rows))


@pytest.mark.parametrize("seed", range(5))
def test_parts_give_back_each_tensor_whole_or_by_rows(monkeypatch, seed):
    monkeypatch.setattr(weight_files, "_PART_BYTES", 200)
    monkeypatch.setattr(weight_files, "_READ_BYTES", 30)
    draw, types = np.random.default_rng(seed), [torch.bfloat16, torch.float64, torch.bool]
    shapes = [tuple(draw.integers(0, 7, draw.integers(4))) for _ in range(30)]
    tensors = {f"t{i}": torch.randn(shape).to(types[i % 3]) for i, shape in enumerate(shapes)}
    files = weight_files.write(tensors)
    assert len(files) > 1
    by_rows = {name: each.empty() for name, each in weight_files.index(files).items()}
    for name, each in weight_files.index(files).items():
        state.read_piece(by_rows[name], each)
    plain = {n: t for each in files.values() for n, t in safetensors.torch.load(each).items()}
    for found in (weight_files.read(files), by_rows, plain):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_changing_mapped_weights_leaves_their_file_alone(monkeypatch):
    monkeypatch.setattr(lazy_files, "LARGE_BYTES", 1)
    files = weight_files.write({"ones": torch.ones(5)})
    weight_files.read(files)["ones"].zero_()
    assert weight_files.read(files)["ones"].tolist() == [1] * 5


def test_an_executors_workers_share_one_file(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    first = broadcast.open_shared("a.safetensors", [b"wei", b"ghts"])
    second = broadcast.open_shared("a.safetensors", iter(pytest.fail, None))
    assert bytes(second) == b"weights"
    assert os.path.samefile(first.path, second.path)

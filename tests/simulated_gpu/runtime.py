"""The parts of `torch.cuda` and NCCL that go with simulated tensors."""

import os
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import distributed

from tests.simulated_gpu import graphs, tensors
from tests.simulated_gpu.tensors import Context, SimulatedGpu, on_gpu

_MEMORY_BYTES = 16 << 30


class Event:
    def __init__(self, **_):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)

    def query(self):
        Context.check()
        return True

    def synchronize(self):
        Context.wait()


class Stream(Event):
    def __init__(self, device=None):
        Context.open()

    def wait_stream(self, other):
        pass

    def record_event(self):
        return Event()


class Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def install():
    _simulate_cuda()
    _simulate_nccl()
    _carry_devices_through_torch()
    # A mode holds for one thread.
    SimulatedGpu().__enter__()
    _wrap(threading.Thread, "_bootstrap_inner", _in_the_mode)
    _wrap(torch.autograd, "_engine_run_backward", _in_the_mode)


def _wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))


def _in_the_mode(function, *args, **kwargs):
    with SimulatedGpu():
        return function(*args, **kwargs)


def _simulate_cuda():
    def allocated(device=None):
        return sum(each.bytes for each in Context.allocations)

    def doing_nothing():
        return lambda *args, **kwargs: None

    class Device(nullcontext):
        pass

    vars(torch.cuda).update(
        is_available=lambda: tensors.device_count() > 0,
        device_count=lambda: tensors.device_count(),
        is_initialized=lambda: Context.is_open,
        set_device=lambda device: Context.open(),
        current_device=lambda: Context.open() or 0,
        get_device_name=lambda device=None: "Simulated GPU",
        get_device_capability=lambda device=None: (8, 0),
        get_device_properties=lambda device=None: SimpleNamespace(major=8, minor=0),
        is_bf16_supported=lambda *args, **kwargs: True,
        device=Device,
        Event=Event,
        Stream=Stream,
        stream=lambda stream: nullcontext(),
        current_stream=lambda device=None: Stream(),
        default_stream=lambda device=None: Stream(),
        synchronize=lambda device=None: Context.open() or Context.wait(),
        CUDAGraph=graphs.Graph,
        graph=graphs.capturing,
        is_current_stream_capturing=Context.is_capturing,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=doing_nothing(),
        set_per_process_memory_fraction=doing_nothing(),
        memory_allocated=allocated,
        memory_reserved=allocated,
        mem_get_info=lambda device=None: (_MEMORY_BYTES - allocated(), _MEMORY_BYTES),
        empty_cache=lambda: Context.wait(),
        # Random numbers come from the CPU's generator, so dropout is the same on both.
        manual_seed_all=doing_nothing(),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    torch.Generator = Generator
    torch.Tensor.record_stream = doing_nothing()
    torch._C._cuda_clearCublasWorkspaces = doing_nothing()
    torch.backends.cudnn.is_acceptable = lambda tensor: False


def _carry_devices_through_torch():
    """Where torch's C++ would see that a tensor is on the CPU."""

    def autocast(init, self, device_type, *args, **kwargs):
        init(self, device_type.replace("cuda", "cpu"), *args, **kwargs)

    def group_by_device(group, lists, *args):
        is_on_gpu = any(map(on_gpu, tensors.tensors_in(lists[0])))
        groups = group(lists, *args).items()
        return {(tensors.CUDA if is_on_gpu else d, dtype): each for (d, dtype), each in groups}

    _wrap(torch.autocast, "__init__", autocast)
    _wrap(torch._C, "_group_tensors_by_device_and_dtype", group_by_device)
    torch.serialization.register_package(
        0,
        lambda storage: "cuda:0" if hasattr(storage, "allocation") else None,
        lambda storage, place: tensors.mark_storage(storage) if "cuda" in place else None,
    )


def _simulate_nccl():
    """On gloo, with the ways in which NCCL is stricter."""
    asked = SimpleNamespace(backend="")

    def init(real, backend, *, store, rank, world_size, **options):
        asked.backend = backend
        if "nccl" in backend:
            store.set(f"simulated/{rank}", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
            if len({store.get(f"simulated/{each}") for each in range(world_size)}) < world_size:
                raise distributed.DistBackendError("NCCL error: Duplicate GPU detected")
        real("gloo", store=store, rank=rank, world_size=world_size, **options)

    def all_reduce(real, tensor, op=distributed.ReduceOp.SUM, *args, **kwargs):
        if on_gpu(tensor) and Context.is_broken:
            raise distributed.DistBackendError("NCCL error: unhandled cuda error")
        if op == distributed.ReduceOp.AVG and not tensor.is_floating_point():  # Only NCCL can.
            real(tensor, distributed.ReduceOp.SUM, *args, **kwargs)
            return tensor.floor_divide_(distributed.get_world_size())
        return real(tensor, op, *args, **kwargs)

    def destroy(real):
        if "nccl" in asked.backend:
            distributed.barrier()
        real()

    def init_or_pass(real, backend, **options):
        return init(real, backend, **options) if "store" in options else real(backend, **options)

    _wrap(distributed, "init_process_group", init_or_pass)
    _wrap(distributed, "all_reduce", all_reduce)
    _wrap(distributed, "destroy_process_group", destroy)
    distributed.get_backend = lambda group=None: asked.backend

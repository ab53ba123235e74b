"""The store where torch's ranks first meet, in a fit and under `run`. This imports torch."""

from datetime import timedelta

import torch
from torch import distributed

from spark_dl_ml._worker.rank import Rank


def open_store(rank: Rank) -> distributed.Store:
    """Connect to the store, which rank 0 serves."""
    assert rank.listener is not None
    return distributed.TCPStore(
        *rank.addresses[0],
        rank.world,
        is_master=rank.index == 0,
        timeout=timedelta(seconds=rank.timeout),
        wait_for_workers=False,
        # Left to open a socket by itself, the store would listen on every interface.
        master_listen_fd=rank.listener.detach() if rank.index == 0 else None,
        use_libuv=torch.__version__ >= "2.8",  # Before that, libuv takes no socket of ours.
    )

"""The counters at which the slices of a split K arrive. A kernel needs zeros, and leaves zeros."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from bimetal.backends.gpu import Gpu
from bimetal.tiles.selection import MAX_WORKSPACE_BYTES

_MAX_SPLIT_TILES = MAX_WORKSPACE_BYTES // (2 * 16 * 16 * 4)
_GRAPH_COUNTERS = 1 << 20

# What no captured call has taken yet. None is ever given back, since a graph may be replayed at any time.
_unclaimed: dict[Gpu, Tensor] = {}
_lock = threading.Lock()


def _lasting_zeros(gpu: Gpu, count: int) -> Tensor:
    # Another thread allocates them, because torch.compile may be routing this one's memory to a graph's pool.
    with ThreadPoolExecutor(1) as other_thread:
        zeros = torch.zeros(count, dtype=torch.int32, device="cpu")
        return other_thread.submit(zeros.to, gpu.device).result()


@functools.lru_cache(maxsize=256)
def _stream_counters(gpu: Gpu, stream: int) -> Tensor:
    with _lock:
        if gpu not in _unclaimed:  # now, because a capture could only record the zeroing
            _unclaimed[gpu] = _lasting_zeros(gpu, _GRAPH_COUNTERS)
    return _lasting_zeros(gpu, _MAX_SPLIT_TILES)


def arrival_counters(gpu: Gpu, tiles: int) -> Tensor:
    """Launches on one stream never overlap in using them."""
    if not gpu.is_capturing():
        return _stream_counters(gpu, gpu.current_stream())
    # Graphs captured on one stream may be replayed on several at once, so each call gets its own.
    with _lock:
        if (stock := _unclaimed.get(gpu)) is not None and len(stock) >= tiles:
            _unclaimed[gpu] = stock[tiles:]
            return stock[:tiles]
    return torch.zeros(tiles, dtype=torch.int32, device=gpu.device)  # which adds a fill to the graph

"""CUDA streams that no other scheduler or search has.

torch deals out 32 streams of each priority in turn, so two users may get the same one. Destroying
a graph frees the cuBLAS workspace of its stream, which every other graph of that stream still
uses. A capture would also record whatever another thread launches there.
"""

import threading
from weakref import WeakValueDictionary

import torch

STREAMS_IN_POOL = 32


class _Lease:
    """Lives as long as the stream that holds it.

    A weak reference to the stream itself would dangle in some versions of torch (pytorch#183403).
    """


_lock = threading.Lock()
_leases: WeakValueDictionary[tuple[torch.device, int], _Lease] = WeakValueDictionary()


def lease_streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    """Return streams that are the caller's while it keeps them, or none if too few are free."""
    streams: list[torch.cuda.Stream] = []
    with _lock:
        for _ in range(STREAMS_IN_POOL):
            stream = torch.cuda.Stream(device, priority=-1)  # other code seldom uses this pool
            if (key := (device, stream.cuda_stream)) not in _leases:
                vars(stream)["lease"] = _leases[key] = _Lease()
                streams.append(stream)
            if len(streams) == count:
                return streams
    return []

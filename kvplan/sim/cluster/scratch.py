"""Each prefill step's temporaries, against the GPU memory that the pools leave free."""

from kvplan._units import GIB, NS_PER_S, format_bytes
from kvplan.spec.failure import Failure
from kvplan.spec.scratch import prefill_scratch, prefill_scratch_bytes
from kvplan.spec.server import Server


class ScratchGuard:
    def __init__(self, server: Server, prompt_logprobs: bool) -> None:
        self.free_bytes = server.memory.free_bytes
        self._server = server

    def bytes_needed(self, prefills: list[tuple[int, int]]) -> int:
        return prefill_scratch_bytes(self._server, prefills)

    def out_of_memory(self, prefills: list[tuple[int, int]], now_ns: int) -> Failure:
        parts = prefill_scratch(self._server, prefills)
        size = max(parts.values())
        return Failure(
            "crash",
            "gpu_bytes",
            now_ns / NS_PER_S,
            1,
            f"CUDA out of memory. Tried to allocate {size / GIB:.2f} GiB.",
            format_bytes(size),
        )

"""Drive SGLang's allocator through `job.json`. Runs in SGLang's interpreter, so it imports nothing of ours.

Its argument is the recorder's folder, whose sandbox and stubs let the engine import with no GPU or network.
"""

import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_MODULES = ("allocator", "paged_allocator", "memory_pool")  # where it has lived


class Engine:
    def __init__(self, tokens: int, page_size: int) -> None:
        self.torch = import_module("torch")
        name = "PagedTokenToKVPoolAllocator" if page_size > 1 else "TokenToKVPoolAllocator"
        modules = [sys.modules.get(f"sglang.srt.mem_cache.{module}") for module in _MODULES]
        kind = next(getattr(module, name) for module in modules if hasattr(module, name))
        fixed = {"dtype": self.torch.bfloat16, "device": "cpu", "kvcache": None, "need_sort": False}
        self.allocator = _call(kind, size=tokens, page_size=page_size, **fixed)
        self.size = page_size
        self.pages: dict[int, int] = {}  # ours to the engine's
        self.in_use: set[int] = set()
        module = sys.modules[kind.__module__]
        for kernel in ("alloc_extend_kernel", "alloc_decode_kernel"):
            if hasattr(module, kernel):
                setattr(module, kernel, _PaddedKernel(getattr(module, kernel), self))

    def grow(
        self, kind: str, before: list[int], after: list[int], lasts: list[int], ours: list[int] | None
    ) -> str:
        """`ours` are the pages that our allocator opened, or None where it refused. Returns any fault."""
        slots = self._allocate(kind, before, after, lasts)
        if (slots is None) != (ours is None):
            return (
                "it refused a call that should fit"
                if slots is None
                else "it had room where none was predicted"
            )
        if slots is None or ours is None:
            return ""
        opened = (slots[slots % self.size == 0] // self.size).tolist()
        if len(opened) != len(ours):
            return f"it opened {len(opened):,} pages in place of {len(ours):,}"
        if len(set(opened) - self.in_use) != len(opened):
            return "it handed out a page twice"
        self.in_use.update(opened)
        self.pages.update(zip(ours, opened, strict=True))
        return ""

    def _allocate(self, kind: str, before: list[int], after: list[int], lasts: list[int]) -> Any:
        size, tensor, new_tokens = self.size, self.torch.tensor, sum(after) - sum(before)
        if size == 1:
            return self.allocator.alloc(new_tokens)
        last_loc = tensor([self.pages.get(last // size, 0) * size + last % size for last in lasts])
        lengths = {"prefix_lens": tensor(before), "seq_lens": tensor(after)}
        lengths |= {f"{name}_cpu": value for name, value in lengths.items()}
        method = getattr(self.allocator, f"alloc_{kind}")
        return _call(method, last_loc=last_loc, extend_num_tokens=new_tokens, **lengths)

    def free(self, ours: list[int]) -> str:
        pages = [self.pages.pop(page) for page in ours]
        self.in_use.difference_update(pages)
        self.allocator.free(self.torch.tensor(pages, dtype=self.torch.int64) * self.size)
        return ""


class _PaddedKernel:
    """Older releases launch first and count afterwards, so a call that they refuse reads past the free list.

    A GPU survives that. Triton's interpreter does not, and is given a longer copy of the list.
    """

    def __init__(self, kernel: Any, engine: Engine) -> None:
        self._kernel, self._engine = kernel, engine

    def __getitem__(self, grid: Any) -> Any:
        def launch(*arguments: Any, **options: Any) -> Any:
            allocator = self._engine.allocator
            free = allocator.free_pages
            padded = self._engine.torch.cat([free, free.new_zeros(2 * allocator.num_pages + grid[0])])
            return self._kernel[grid](*(padded if value is free else value for value in arguments), **options)

        return launch


def _call(function: Any, **offered: Any) -> Any:
    """Releases differ in which of these arguments they take."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in taken})


def main(recorder_folder: str) -> None:
    job = json.loads(Path("job.json").read_text())
    sys.modules["kvplan_recorder"] = package = ModuleType("kvplan_recorder")
    package.__path__ = [recorder_folder]
    import_module("kvplan_recorder.sandbox").prepare()
    import_module(f"kvplan_recorder.{job['driver']}").Driver.load()
    engine, free_tokens, fault = Engine(job["tokens"], job["page_size"]), [], ""
    for kind, *arguments in job["calls"]:
        if kind == "step":
            free_tokens.append(int(engine.allocator.available_size()))
        elif fault := engine.free(*arguments) if kind == "free" else engine.grow(kind, *arguments):
            break
    Path("outcome.json").write_text(json.dumps({"free_tokens": free_tokens, "fault": fault}))


if __name__ == "__main__":
    main(sys.argv[1])

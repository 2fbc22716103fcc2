"""A stand-in for the EAGLE worker: no draft model, and every step accepts the same number of tokens.

Admission, look-ahead slots, the decode check and the release of unused slots remain the engine's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .run import Run
from .sandbox import nothing, patch


def use_scripted_worker() -> None:
    from sglang.srt.arg_groups import speculative_hook
    from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    class Worker(BaseSpecWorker):  # type: ignore[misc]
        forward_batch_generation = nothing

        def __init__(self, target_worker: Any, **kwargs: Any) -> None:
            super().__init__()
            self._target_worker, self._draft_worker = target_worker, None

    patch(SpeculativeAlgorithm, "create_worker", lambda *args: Worker)
    patch(speculative_hook, "_disable_overlap_schedule_for_cpu", nothing)  # only the real worker needs it off


def connect(run: Run, accept_length: int) -> None:
    patch(run.scheduler.draft_worker, "forward_batch_generation", partial(_forward, run, accept_length))


def _forward(
    run: Run, accept_length: int, batch: Any, on_publish: Callable[..., None] | None = None, **kwargs: Any
) -> Any:
    import torch
    from sglang.srt.speculative.eagle_info import EagleDraftInput

    if batch.forward_mode.is_extend():
        result = run.scheduler.tp_worker.forward_batch_generation(batch)
        result.new_seq_lens, last_tokens = batch.seq_lens, result.next_token_ids
    else:
        result = _verify(run, accept_length, batch)
        last_tokens = result.next_token_ids[accept_length - 1 :: result.speculative_num_draft_tokens]
    if on_publish is not None:
        on_publish(result.new_seq_lens)
    count = len(batch.reqs)
    result.next_draft_input = EagleDraftInput(
        topk_p=torch.ones(count, 1),
        topk_index=torch.zeros(count, 1, dtype=torch.int64),
        hidden_states=torch.zeros(count, run.scheduler.model_config.hidden_size, dtype=torch.bfloat16),
        bonus_tokens=last_tokens,
    )
    return result


def _verify(run: Run, accept_length: int, batch: Any) -> Any:
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.utils import GenerationBatchResult

    width = run.driver.job["settings"]["speculative_num_draft_tokens"]
    stored = zip(batch.reqs, batch.seq_lens.tolist(), strict=True)
    tokens = [run.clients.token(req, length + 1 + ahead) for req, length in stored for ahead in range(width)]
    return GenerationBatchResult(
        logits_output=LogitsProcessorOutput(next_token_logits=None),
        next_token_ids=torch.tensor(tokens, dtype=torch.int64),
        speculative_num_draft_tokens=width,
        accept_lens=torch.full((len(batch.reqs),), accept_length, dtype=torch.int32),
        new_seq_lens=batch.seq_lens + accept_length,
    )

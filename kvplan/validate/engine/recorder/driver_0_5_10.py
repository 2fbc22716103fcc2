"""SGLang 0.5.10 on a CPU."""

import inspect
import os
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from . import driver, transfers
from .job import Json
from .run import Run
from .sandbox import LOOPBACK, nothing, patch, stub_modules, wrap


class Driver(driver.Driver):
    @staticmethod
    def load() -> None:
        stub_modules("IPython", "torchvision", "sgl_kernel", "compressed_tensors", "gguf")
        import sglang.srt.managers.scheduler
        import sglang.srt.managers.tp_worker
        import sglang.srt.models.registry  # noqa: F401

    def start(self, args: Json) -> Any:
        import torch
        from sglang.srt.disaggregation import decode
        from sglang.srt.managers import scheduler
        from sglang.srt.mem_cache import memory_pool_host as host
        from sglang.srt.model_executor import model_runner
        from sglang.srt.server_args import PortArgs, ServerArgs

        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = self.rendezvous()
        patch(scheduler, "create_scheduler_watchdog", nothing)  # it would signal our parent process
        patch(model_runner.ModelRunner, "load_model", driver.load_no_model)
        patch(model_runner, "compute_initial_expert_location_metadata", nothing)
        if "prefill" in self.features:
            transfers.use_fake_senders()
            patch(model_runner.ModelRunner, "init_shared_mooncake_transfer_engine", nothing)
        if "decode" in self.features:
            patch(decode, "FAKE_BOOTSTRAP_HOST", LOOPBACK)
            patch(torch.cuda, "synchronize", nothing)  # around a retracted request's copy
        if "hisparse" in self.features:
            driver.skip_host_copies(host.ALLOC_MEMORY_FUNCS, host.MLATokenToKVPoolHost)
        if "session_logprob_leak" in self.job.get("faults", ()):
            _put_back_the_logprob_leak()
        server_args = ServerArgs(
            grammar_backend="none",
            disable_cuda_graph=True,
            disable_piecewise_cuda_graph=True,
            nccl_port=1,  # never bound
            **args,
        )
        return scheduler.Scheduler(server_args, PortArgs.init_new(server_args), 0, 0, 0, 0, 0, 0, None)

    def make_request(self, index: int, prompt: list[int], request: Json) -> Any:
        from sglang.srt.managers.io_struct import TokenizedGenerateReqInput

        fields = self.request_fields(index, request)
        return TokenizedGenerateReqInput(input_ids=prompt, mm_inputs=None, **fields)

    def connect(self, run: Run) -> None:
        from sglang.srt.managers.schedule_batch import ScheduleBatch

        s = self.scheduler
        patch(s, "recv_requests", run.next_step)
        patch(s.tp_worker, "forward_batch_generation", partial(_forward, run))
        wrap(s, "_add_request_to_queue", partial(driver.watch_queue, run))
        wrap(ScheduleBatch, "retract_decode", partial(_watch_aborts, run))
        if "prefill" in self.features:
            transfers.delay_senders(run)
        if "decode" in self.features:
            transfers.delay_receivers(run)
            wrap(s.disagg_decode_transfer_queue, "_commit_transfer_to_req", partial(_hand_over, run))

    def constants(self) -> Json:
        from sglang.srt.environ import envs
        from sglang.srt.managers import schedule_policy

        return driver.ratio_constants(self.scheduler) | {
            "retract_decode_steps": envs.SGLANG_RETRACT_DECODE_STEPS.get(),
            "clip_max_new_tokens": schedule_policy.CLIP_MAX_NEW_TOKENS,
        }


def _forward(run: Run, batch: Any, **kwargs: Any) -> Any:
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.utils import GenerationBatchResult

    output = LogitsProcessorOutput(next_token_logits=None)
    if batch.return_logprob:
        output.next_token_logprobs = torch.zeros(len(batch.seq_lens))
        if batch.forward_mode.is_extend():
            count = sum(batch.extend_seq_lens) - sum(batch.extend_logprob_start_lens)
            output.input_token_logprobs = torch.zeros(count)
    return GenerationBatchResult(logits_output=output, next_token_ids=torch.tensor(run.next_tokens()))


def _watch_aborts(run: Run, retract: Callable[..., Any], *args: Any) -> Any:
    retracted, ratio, aborted = retract(*args)
    for req in aborted:
        run.on_oom_abort(req)
    return retracted, ratio, aborted


def _hand_over(run: Run, commit: Callable[..., Any], item: Any) -> Any:
    """Put the first token where a prefill server would have written it."""
    buffers = run.scheduler.disagg_decode_transfer_queue.metadata_buffers
    buffers.output_ids[item.metadata_buffer_index][0] = run.clients.first_token(item.req)
    return commit(item)


def _put_back_the_logprob_leak() -> None:
    """sglang#20557, which no wheel has: disable, in memory, the guard that fixed it."""
    from sglang.srt.managers import schedule_batch

    source = textwrap.dedent(inspect.getsource(schedule_batch.Req.init_next_round_input))
    guard = "and self.session.streaming"
    if source.count(guard) != 1:
        raise RuntimeError("this release has no guard against the session logprob leak to take out")
    scope: Json = {}
    exec(
        "from __future__ import annotations\n" + source.replace(guard, "and False"),
        vars(schedule_batch),
        scope,
    )
    patch(schedule_batch.Req, "init_next_round_input", scope["init_next_round_input"])

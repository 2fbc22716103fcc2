"""SGLang 0.4.4.post1 on a CPU."""

from collections.abc import Callable
from typing import Any

from . import driver
from .job import Json
from .run import Run
from .sandbox import nothing, patch, stub_modules, wrap


class Driver(driver.Driver):
    @staticmethod
    def load() -> None:
        from triton.runtime import cache

        for name in ("default_cache_dir", "default_dump_dir", "default_override_dir"):
            setattr(cache, name, None)  # imported but not used; gone in Triton 3.6
        stub_modules("IPython", "torchvision", "vllm", "sgl_kernel", "decord", "gguf")
        import sglang.srt.managers.scheduler  # noqa: F401

    def start(self, args: Json) -> Any:
        import torch
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_executor import model_runner
        from sglang.srt.server_args import PortArgs, ServerArgs

        method = {"distributed_init_method": self.rendezvous()}
        wrap(model_runner, "init_distributed_environment", lambda init, **kwargs: init(**kwargs | method))
        patch(Scheduler, "watchdog_thread", nothing)  # it would signal our parent process
        patch(torch.cuda, "Stream", nothing)  # made by the KV pool, used only to store KV
        patch(model_runner.ModelRunner, "load_model", driver.load_no_model)
        patch(model_runner, "apply_torchao_config_to_model", nothing)
        return Scheduler(ServerArgs(**args), PortArgs(**self.ports()), gpu_id=0, tp_rank=0, dp_rank=None)

    def make_request(self, index: int, prompt: list[int], request: Json) -> Any:
        from sglang.srt.managers.io_struct import TokenizedGenerateReqInput

        fields = self.request_fields(index, request)
        return TokenizedGenerateReqInput(input_ids=prompt, image_inputs=None, **fields)

    def connect(self, run: Run) -> None:
        import torch

        def queued(add: Callable[..., Any], req: Any) -> Any:
            run.on_queue(req)
            return add(req)

        def retracted(extend: Callable[..., Any], reqs: list[Any]) -> Any:
            for req in reqs:
                run.on_retract(req)
            return extend(reqs)

        s = self.scheduler
        patch(s, "recv_requests", run.next_step)
        patch(s.tp_worker, "forward_batch_generation", lambda batch: (None, torch.tensor(run.next_tokens())))
        wrap(s, "_add_request_to_queue", queued)
        wrap(s, "_extend_requests_to_queue", retracted)

    def loop(self) -> None:
        self.scheduler.event_loop_normal()

    def constants(self) -> Json:
        from sglang.global_config import global_config
        from sglang.srt.managers import schedule_policy

        return driver.ratio_constants(self.scheduler) | {
            "retract_decode_steps": global_config.retract_decode_steps,
            "clip_max_new_tokens": schedule_policy.CLIP_MAX_NEW_TOKENS_ESTIMATION,
        }

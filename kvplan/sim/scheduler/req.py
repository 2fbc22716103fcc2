"""One request as the scheduler holds it."""

from typing import Literal

from kvplan.spec.failure import Pool
from kvplan.workload.traffic import Request

FinishReason = Literal["stop", "length", "abort"]


class Req:
    """A listener may read the fields set here."""

    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self.prompt_tokens = request.input_tokens  # a session's history included
        self.generated = 0  # output tokens; up to date whenever a listener hears of the request
        self.cached_tokens = 0  # the prefix hit of its first prefill
        self.transfer_tokens = 0  # what its transfer or staging copy carries
        self.finish_reason: FinishReason | None = None
        self.clipped = False  # it ended by length, at a limit below the one that the client sent
        self.error = ""  # of an abort: what the client is told
        self.error_pool: Pool | None = None  # and the pool that caused it, if one did

"""Admission of requests with ignore_eos, whose lengths are known: will the peak fit?"""

from bisect import bisect_left

from kvplan.sim.scheduler.req import Req
from kvplan.sim.scheduler.tokens import Node


def _tokens_left(req: Req) -> int:
    return req.max_new_tokens - req.generated


def peak_tokens(reqs: list[Req]) -> int:
    """The most that those with ignore_eos will hold beyond today. Mirrors `DecodeProjection.peak_tokens`.

    A cached node comes free with the last of them to lock it, unless another request locks it too.
    """
    finishers = [req for req in reqs if req.ignore_eos and req.max_new_tokens > req.generated]
    finishers.sort(key=_tokens_left, reverse=True)
    claimed: set[Node] = set()
    if len(finishers) < len(reqs):
        for req in reqs:
            if not (req.ignore_eos and req.max_new_tokens > req.generated):
                _claim(req, claimed)
    frees = [req.prompt_tokens + req.generated - req.node.end + _claim(req, claimed) for req in finishers]
    peak, freed = 0, sum(frees)
    for count, req in enumerate(finishers, 1):
        freed -= frees[count - 1]
        peak = max(peak, (req.max_new_tokens - req.generated + 1) * count - freed)
    return peak


def _claim(req: Req, claimed: set[Node]) -> int:
    """The tokens on the request's path that nobody has claimed yet."""
    if req.streams and req.has_row:  # its session holds the lock
        return 0
    node, tokens = req.node, 0
    while node.parent is not None and node not in claimed:
        claimed.add(node)
        tokens += node.size
        node = node.parent
    return tokens


class FinishOrder:
    """The older test, used only with the radix cache off. Mirrors `add_one_req_ignore_eos`."""

    def __init__(self, reqs: list[Req], ratio: float) -> None:
        self._ratio = ratio
        states = [self._state(req) for req in reqs]
        self._states = sorted([state for state in states if state[0] > 0], key=lambda state: state[0])

    def add(self, req: Req) -> None:
        state = self._state(req)
        if state[0] > 0:  # SGLang's search never goes past the last place
            place = bisect_left([left for left, _ in self._states[:-1]], state[0])
            self._states.insert(place, state)

    def shortfall(self, free_tokens: int, until_next_finish: bool) -> float:
        """By how much the worst moment misses; it fits only if this is negative."""
        states, worst, freed = self._states, -1.0, 0
        for place, (left, occupied) in enumerate(states):
            steps = states[min(place + 1, len(states) - 1)][0] if until_next_finish else left
            count = len(states) - place
            spare = free_tokens + freed - steps * count
            worst = max(worst, (0 if until_next_finish else count) - spare)
            freed += occupied
        return worst

    def _state(self, req: Req) -> tuple[float, int]:
        ratio = 1.0 if req.ignore_eos else self._ratio
        return req.max_new_tokens * ratio - req.generated, req.prompt_tokens + req.generated

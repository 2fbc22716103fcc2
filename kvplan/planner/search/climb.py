"""A local search over one kind of server: every layout first, then one field at a time from the best."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kvplan.planner.question import Question
from kvplan.planner.search.provision import Provisioner
from kvplan.planner.search.space import Choice, Space
from kvplan.planner.search.trials import QUICK, Bench, Trial
from kvplan.spec.server import Server, Tier

_STARTS = 2  # layouts from which to climb
_WORTH_CLIMBING = 0.85  # of the best layout's throughput
_LEAST_GAIN = 1.003  # below this, a step is noise


class Climber:
    def __init__(self, question: Question, bench: Bench) -> None:
        self.question = question
        self.bench = bench
        self.provisioner = Provisioner(question)
        self._servers: dict[Choice, Server | None] = {}

    @property
    def weighed(self) -> int:
        """Distinct configurations: those that the bounds ruled out, and those simulated."""
        safe = {server.flags for server in self._servers.values() if server}
        return len(safe) + sum(server is None for server in self._servers.values())

    def server(self, choice: Choice) -> Server | None:
        if choice not in self._servers:
            self._servers[choice] = self.provisioner.provision(choice)
        return self._servers[choice]

    def starts(self, space: Space) -> list[Choice]:
        """For each layout, the usual choice, or else the nearest leaner one that can be safe."""
        lean: dict[str, Any] = {"mtp": False, "chunk_tokens": 2048}
        leaner: list[dict[str, Any]] = [
            {},
            {"expert_parallel": True},
            {"mtp": False},
            lean,
            lean | {"expert_parallel": True},
        ]
        leaner += [lean | {"guard": "rows"}, lean | {"kv_cache_dtype": "bfloat16"}]
        found = []
        for layout in space.axes["layout"]:
            if self.provisioner.loads(layout):
                choices = (space.start(layout=layout, **given) for given in leaner)
                found += [choice for choice in [next(filter(self.server, choices), None)] if choice]
        return found

    def climb(self, space: Space, gpus: int, one_side: bool = False) -> dict[Choice, Trial]:
        """Every choice that was simulated, on as many replicas as `gpus` hold."""
        tried: dict[Choice, Trial] = {}

        def best_of(choices: Iterable[Choice]) -> list[Choice]:
            settled = self._within_tpot(space, gpus, list(choices), tried, one_side)
            return sorted(settled, key=lambda choice: tried[choice].rank, reverse=True)

        starts = best_of(self.starts(space))
        for here in starts[:_STARTS]:
            if tried[here].output_tok_s < _WORTH_CLIMBING * tried[starts[0]].output_tok_s:
                continue
            while better := [c for c in best_of(_around(space, here)) if _beats(tried[c], tried[here])]:
                here = best_of([better[0], _all_at_once(space, here, better)])[0]
        # The best that cannot retract may be preferred, so it needs its own look.
        leaders = sorted(tried, key=lambda choice: tried[choice].rank, reverse=True)
        by_layout = {choice.layout: choice for choice in reversed(leaders) if tried[choice].can_retract}
        guards = [guard for guard in space.axes["guard"] if guard != "retraction"]
        best_of(
            replace(choice, guard=guard)
            for choice in leaders
            if choice in by_layout.values()
            for guard in guards
        )
        return tried

    def simulate(self, choices: Iterable[Choice], gpus: int, one_side: bool = False) -> dict[Choice, Trial]:
        deployments = {
            choice: self.question.deployment([Tier(server, gpus // server.gpus)])
            for choice in choices
            if (server := self.server(choice))
        }
        trials = self.bench.trials(list(deployments.values()), QUICK, one_side)
        return dict(zip(deployments, trials, strict=True))

    def _within_tpot(
        self, space: Space, gpus: int, choices: list[Choice], tried: dict[Choice, Trial], one_side: bool
    ) -> list[Choice]:
        """At saturation the batch sets the latency, so a choice that misses is tried with fewer requests."""
        settled: list[Choice] = []
        saturated = one_side or self.question.sample.arrivals == "backlog"
        while choices:
            trials = self.simulate(choices, gpus, one_side)
            tried |= trials
            settled += trials
            missing = {
                c: trial for c, trial in trials.items() if saturated and trial.misses.get("tpot", 0) > 1
            }
            choices = [smaller for item in missing.items() if (smaller := _smaller_batch(space, *item))]
        return settled


def _around(space: Space, here: Choice) -> list[Choice]:
    """HiSparse is searched without MTP, so turning one on turns the other off."""
    return [
        replace(choice, **{"host_ratio": {"mtp": False}, "mtp": {"host_ratio": 0}}[name])  # type: ignore[arg-type]
        if choice.mtp and choice.host_ratio
        else choice
        for name, choice in space.neighbours(here)
    ]


def _all_at_once(space: Space, here: Choice, better: list[Choice]) -> Choice:
    """The best improvement of each field, together. It usually saves several rounds."""
    changes = {
        name: getattr(choice, name)
        for choice in reversed(better)
        for name in space.axes
        if getattr(choice, name) != getattr(here, name)
    }
    return replace(here, **changes)


def _beats(challenger: Trial, holder: Trial) -> bool:
    if max(challenger.miss, holder.miss) > 1:
        return max(challenger.miss, 1) * _LEAST_GAIN < holder.miss or challenger.miss <= 1
    return challenger.output_tok_s > _LEAST_GAIN * holder.output_tok_s


def _smaller_batch(space: Space, choice: Choice, trial: Trial) -> Choice | None:
    rows = trial.deployment.tiers[0].server.capacity.max_running_requests
    aim = choice.fill * min(trial.metrics.peak_running / rows, 1) / trial.misses["tpot"] ** 1.3
    lower = [fill for fill in space.axes["fill"] if fill < choice.fill]
    if rows == 1 or not lower:
        return None
    return replace(choice, fill=max((fill for fill in lower if fill <= aim), default=lower[0]))

"""The time of a server's prefill and decode steps, summed from the costs of its layers."""

from dataclasses import astuple
from typing import Final

from kvplan.sim.steptime.attention import (
    AttentionCost,
    attention_cost,
    indexer_cost,
    linear_attention_cost,
    queries_per_step,
)
from kvplan.sim.steptime.feedforward import FeedForwardCost, dense_cost, experts_cost
from kvplan.sim.steptime.parameters import FITTED, PIECEWISE_LAUNCH_SHARE, SCHEDULER_US, Parameters
from kvplan.sim.steptime.rates import gemm_ns
from kvplan.spec.server import Platform
from kvplan.spec.settings import Settings

UNLIMITED_STEPS: Final = 1 << 40


def default_accept_length(settings: Settings, fit: Parameters = FITTED) -> float:
    """Tokens that a decode step yields: its own, and each draft token up to the first rejected."""
    if settings.speculation is None:
        return 1.0
    drafts = min(settings.speculation.num_steps, settings.speculation.num_draft_tokens - 1)
    return sum(fit.draft_acceptance**position for position in range(drafts + 1))


class StepTimes:
    """Attention-DP ranks step together: a step costs the fullest rank's attention and everyone's experts."""

    def __init__(self, platform: Platform, settings: Settings, fit: Parameters = FITTED) -> None:
        model, gpu = platform.model, platform.gpu
        self._settings = settings
        self._profile = platform.profile
        self._fit = fit
        self._gpu = gpu
        self._top_k = model.index_topk if model.attention == "dsa" else 0
        self._untouched = 1 - fit.expert_spread * model.experts_per_token / max(model.experts, 1)
        self._decode_terms: dict[tuple[int, int], tuple[int, int, int]] = {}

        parts = (model, gpu, settings, fit)
        attention = [(model.kv_layers, attention_cost(*parts))]
        if model.indexer_layers:
            attention.append((model.indexer_layers, indexer_cost(*parts)))
        if model.linear_attention_layers:
            attention.append((model.linear_attention_layers, linear_attention_cost(*parts)))
        mlps = [(model.layers - model.moe_layers, dense_cost(*parts))]
        if model.moe_layers:
            mlps.append((model.moe_layers, experts_cost(*parts)))
        self._attention = AttentionCost(*_total([(count, astuple(cost)) for count, cost in attention]))
        self._mlp = FeedForwardCost(*_total([(count, astuple(cost)) for count, cost in mlps]))

        head_gpus = settings.attn_tp_size if settings.enable_dp_lm_head else settings.tp_size
        read, multiply = gemm_ns(gpu, model.vocab_size * model.hidden_size / head_gpus, "bf16")
        self._head_ns = read / fit.weights_bandwidth
        self._head_token_ns = multiply / fit.gemm_compute * head_gpus / settings.attn_tp_size
        modules = model.layers * (1 + (model.attention != "gqa")) + model.indexer_layers + model.moe_layers
        self._launch_ns = 1000 * fit.launch_us * modules
        self._scheduler_ns = 0.0 if settings.overlap_schedule else 1000 * SCHEDULER_US
        self._draft_share = 1 / model.layers if settings.speculation else 0.0  # the draft is one layer

    def extend_ns(self, new_tokens: int, past_tokens: int) -> float:
        """One request's part in its rank's prefill step."""
        cost, top_k = self._attention, self._top_k
        pairs = new_tokens * (past_tokens + new_tokens / 2)
        ns = new_tokens * (cost.token + self._mlp.rank_token) + cost.request
        if not top_k or past_tokens + new_tokens <= top_k:  # too short for the indexer to drop anything
            return ns + pairs * cost.pair + past_tokens * cost.past_token
        return ns + pairs * cost.index_pair + new_tokens * top_k * cost.selected_pair

    def prefill_ns(self, tokens: int, slowest_rank_ns: float) -> int:
        """A step of `tokens` over all ranks. `slowest_rank_ns` sums `extend_ns` over one rank's requests."""
        gpu_ns = (self._layers_ns(tokens, tokens) + slowest_rank_ns) * (1 + self._draft_share) + self._head_ns
        launch_ns = self._launch_ns * (PIECEWISE_LAUNCH_SHARE if self._settings.prefill_graphs else 1)
        return 1 + int((max(gpu_ns, launch_ns) + self._scheduler_ns) * self._profile.prefill_time_scale)

    def decode(self, batch: int, fullest_batch: int, mean_length: int) -> tuple[int, int, int]:
        """The next decode step's time; what a token more of length adds; and for how many tokens it does.

        All three are integers, so that any number of steps sums exactly.
        """
        terms = self._decode_terms.get((batch, fullest_batch))
        if terms is None:
            terms = self._decode_terms[batch, fullest_batch] = self._find_decode_terms(batch, fullest_batch)
        fixed, key, selected_key = terms
        if mean_length < self._top_k:
            return fixed + (key + selected_key) * mean_length, key + selected_key, self._top_k - mean_length
        return fixed + key * mean_length + selected_key * self._top_k, key, UNLIMITED_STEPS

    def _find_decode_terms(self, batch: int, fullest_batch: int) -> tuple[int, int, int]:
        settings, cost = self._settings, self._attention
        queries = queries_per_step(settings)
        fixed = self._pass_ns(batch * queries, fullest_batch * queries) + fullest_batch * cost.request
        fixed += self._head_ns + fullest_batch * queries * (self._head_token_ns + 1000 * self._fit.request_us)
        drafts = settings.speculation.num_steps if settings.speculation else 0
        draft = self._pass_ns(batch, fullest_batch) * self._draft_share + self._head_ns
        fixed += drafts * (draft + 1000 * self._fit.draft_us)
        if fullest_batch > settings.decode_graph_max_bs:
            fixed = max(fixed, self._launch_ns)
        waves = -(-fullest_batch * queries // self._gpu.sm_count)
        scale = self._profile.decode_time_scale
        keys_scale = scale * (1 + drafts * self._draft_share)
        return (
            1 + int((fixed + self._scheduler_ns) * scale),
            round((fullest_batch * cost.key + waves * cost.scanned_key) * keys_scale),
            round(fullest_batch * cost.selected_key * keys_scale),
        )

    def _pass_ns(self, tokens: int, rank_tokens: int) -> float:
        """A decode pass, less attention itself. CUDA graphs pad every rank to the fullest."""
        own = rank_tokens * (self._attention.token + self._mlp.rank_token)
        return own + self._layers_ns(tokens, rank_tokens * self._settings.attn_dp_size)

    def _layers_ns(self, tokens: int, padded_tokens: int) -> float:
        mlp = self._mlp
        touched: float = 1 - self._untouched**tokens
        return self._attention.fixed + mlp.fixed + padded_tokens * mlp.token + touched * mlp.all_experts


def _total(layers: list[tuple[int, tuple[float, ...]]]) -> list[float]:
    """Each term of a cost, summed over (how many layers, the terms of one)."""
    scaled = [[count * term for term in terms] for count, terms in layers]
    return [sum(column) for column in zip(*scaled, strict=True)]

"""Distributions of prompt and output lengths, and the text that describes them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from kvplan._errors import InputError, did_you_mean
from kvplan._quantities import parse_tokens
from kvplan.workload.table import MAX_TOKENS

_LOGNORMAL: Final = re.compile(r"log-?normal\s*[(:](.*?)\)?", re.IGNORECASE | re.DOTALL)
_RANGE: Final = re.compile(r"(?<=[^eE])(?:-|\u2013|\.\.|\bto\b)")
_LOGNORMAL_KEYS: Final = ("median", "mean", "sigma", "min", "max")
_LOGNORMAL_ADVICE: Final = "Write it as lognormal(median=2k, sigma=1, max=32k); mean may replace median."
_Z_OF_DEFAULT_MAX: Final = 3.090232  # the 99.9th percentile


@dataclass(frozen=True, slots=True)
class Uniform:
    """Both ends included. A fixed length has them equal."""

    shortest: int
    longest: int

    def quantiles(self, shares: Iterable[float]) -> list[int]:
        span = self.longest - self.shortest + 1
        return [min(self.shortest + int(share * span), self.longest) for share in shares]


@dataclass(frozen=True, slots=True)
class Lognormal:
    """Draws beyond either end become that end, as `max_new_tokens` would make them."""

    median: float
    sigma: float
    shortest: int
    longest: int
    open_ended: bool  # the user named no maximum

    def share_cut(self) -> float:
        """Of the draws, those that would be longer than `longest`."""
        return math.erfc(math.log(self.longest / self.median) / self.sigma / math.sqrt(2)) / 2

    def quantiles(self, shares: Iterable[float]) -> list[int]:
        from statistics import NormalDist

        inverse = NormalDist(math.log(self.median), self.sigma).inv_cdf
        lengths = (round(math.exp(inverse(min(max(share, 1e-12), 1 - 1e-12)))) for share in shares)
        return [min(max(length, self.shortest), self.longest) for length in lengths]


Lengths = Uniform | Lognormal


def parse_length(value: str | int, what: str, least: int = 1) -> int:
    tokens = parse_tokens(value, what)
    if not least <= tokens <= MAX_TOKENS:
        raise InputError(f"{what} cannot be {value}. Give from {least} to {MAX_TOKENS:,} tokens.")
    return tokens


def parse_lengths(value: str | int, what: str, limit: int | None = None) -> Lengths:
    """Reads "4k", "50k-100k" or "lognormal(...)". A lognormal without a maximum ends at `limit`."""
    text = str(value).strip()
    if text.lower().startswith("log"):
        return _parse_lognormal(text, what, limit)
    ends = [end.strip() for end in _RANGE.split(text, maxsplit=1)]
    if not all(ends):
        raise InputError(f"{what} cannot be {text[:60]!r}. Give a length such as 4k, or a range: 2k-8k.")
    shortest, longest = parse_length(ends[0], what), parse_length(ends[-1], what)
    if shortest > longest:
        raise InputError(f"{what} {text} runs backwards. Write {ends[1]}-{ends[0]}.")
    return Uniform(shortest, longest)


def unit_warning(value: str | int | None, what: str) -> list[str]:
    """People say "50-100k" for 50k-100k, but "100-4k" for what it says. Both are taken as written."""
    match = re.fullmatch(r"(\d{1,3}) ?- ?(\d{1,4})(ki?)", str(value).strip(), re.IGNORECASE | re.ASCII)
    if match is None or int(match[1]) >= int(match[2]):
        return []
    low, high, unit = match.groups()
    return [f"{what} {value} starts at {low} tokens. For {low}{unit}, write {low}{unit}-{high}{unit}."]


def _parse_lognormal(text: str, what: str, limit: int | None) -> Lognormal:
    given = _lognormal_arguments(text, what)
    if "sigma" not in given or ("median" in given) == ("mean" in given):
        raise InputError(f"{what}: a lognormal needs sigma, and median or mean. {_LOGNORMAL_ADVICE}")
    try:
        sigma = float(given["sigma"])
    except ValueError:
        sigma = math.nan
    if not 0 < sigma <= 5:
        raise InputError(
            f"{what}: sigma cannot be {given['sigma']!r}. It is the standard deviation of the "
            "length's logarithm: above 0, at most 5, and usually near 1."
        )
    tokens = {key: parse_length(value, f"{what}: {key}") for key, value in given.items() if key != "sigma"}
    median = tokens["median"] if "median" in tokens else tokens["mean"] / math.exp(sigma**2 / 2)
    shortest = tokens.get("min", 1)
    percentile = max(shortest, min(math.ceil(median * math.exp(sigma * _Z_OF_DEFAULT_MAX)), MAX_TOKENS))
    longest = tokens.get("max") or limit or percentile
    if shortest > longest:
        raise InputError(f"{what}: min ({shortest:,}) is above the longest length allowed ({longest:,}).")
    return Lognormal(median, sigma, shortest, longest, open_ended="max" not in tokens)


def _lognormal_arguments(text: str, what: str) -> dict[str, str]:
    match = _LOGNORMAL.fullmatch(text[:500])
    pairs = [part.partition("=") for part in re.split(r",(?=\s*[A-Za-z])", match[1])] if match else []
    given = {key.strip().lower(): value.strip() for key, _, value in pairs}
    if not given or not all(given.values()) or len(given) < len(pairs):
        raise InputError(f"{what} cannot be {text[:60]!r}. {_LOGNORMAL_ADVICE}")
    for key in given:
        if key not in _LOGNORMAL_KEYS:
            hint = did_you_mean(key, _LOGNORMAL_KEYS)
            raise InputError(f"{what}: a lognormal has no {key!r}.{hint} {_LOGNORMAL_ADVICE}")
    return given

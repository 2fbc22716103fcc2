"""Seeded random columns.

Draws are stratified: n of them take one value from each n-th of the distribution, in random order. A short
run then has the right mean and the right tail, and neighbours are still as good as independent.
"""

import math
from array import array
from collections.abc import Callable, Iterable
from itertools import accumulate, chain
from random import Random
from typing import Final

from kvplan._errors import InputError
from kvplan._units import NS_PER_S
from kvplan.workload.table import MAX_TIME_NS

_MAX_STRATA: Final = 65_536


def stream(seed: int, name: str) -> Random:
    """Each column has its own, so that changing the rate leaves the lengths alone."""
    return Random(f"{seed}/{name}")


def stratified(
    quantiles: Callable[[Iterable[float]], list[int]], count: int, random: Random, typecode: str = "i"
) -> "array[int]":
    values = array(typecode)
    rounds, rest = divmod(count, _MAX_STRATA)
    for strata, times in ((_MAX_STRATA, rounds), (rest, 1)):
        if times:
            shares = [(stratum + random.random()) / strata for stratum in range(strata)]
            values += array(typecode, quantiles(shares)) * times
    shuffle(values, random)
    return values


def shuffle(values: "array[int]", random: Random) -> None:
    if len(values) <= _MAX_STRATA:
        random.shuffle(values)
        return
    import numpy as np  # only now is it worth its import

    # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
    np.random.RandomState(random.getrandbits(32)).shuffle(np.frombuffer(values, dtype=values.typecode))


def poisson_arrivals(rate: float, count: int, seed: int) -> "array[int]":
    """Times in ns, the first of them 0."""
    mean_gap_ns = NS_PER_S / rate
    if mean_gap_ns * (count + 40) > MAX_TIME_NS:
        raise InputError(f"At {rate:g} requests a second, {count:,} would take decades. Raise --rate.")

    def quantiles(shares: Iterable[float]) -> list[int]:
        return [round(-math.log(max(1 - share, 1e-16)) * mean_gap_ns) for share in shares]

    gaps = stratified(quantiles, count - 1, stream(seed, "arrivals"), "q")
    return array("q", accumulate(chain([0], gaps)))

"""The time of a run of decode steps, and its inverse, in exact integer arithmetic."""

from math import isqrt


def leap_ns(first_ns: int, growth_ns: int, steps: int) -> int:
    """The sum of `steps` step times, each `growth_ns` longer than the one before."""
    return steps * first_ns + growth_ns * (steps * (steps - 1) // 2)


def steps_to_cover(first_ns: int, growth_ns: int, span_ns: int) -> int:
    """The fewest steps that take at least `span_ns`."""
    if span_ns <= first_ns:
        return 1 if span_ns > 0 else 0
    if growth_ns == 0:
        return -(-span_ns // first_ns)
    linear = 2 * first_ns - growth_ns
    steps = (isqrt(linear * linear + 8 * growth_ns * span_ns) - linear) // (2 * growth_ns)
    return steps if leap_ns(first_ns, growth_ns, steps) >= span_ns else steps + 1

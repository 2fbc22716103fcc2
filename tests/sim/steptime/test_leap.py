from hypothesis import given
from hypothesis import strategies as st

from kvplan.sim.steptime.leap import leap_ns, steps_to_cover

FIRST, GROWTH = st.integers(1, 10**9), st.integers(0, 10**5)


@given(FIRST, GROWTH, st.integers(0, 300))
def test_a_leap_is_the_sum_of_its_steps(first, growth, steps):
    assert leap_ns(first, growth, steps) == sum(first + n * growth for n in range(steps))


@given(FIRST, GROWTH, st.integers(1, 10**15))
def test_steps_to_cover_are_the_fewest_that_do(first, growth, span):
    steps = steps_to_cover(first, growth, span)
    assert leap_ns(first, growth, steps - 1) < span <= leap_ns(first, growth, steps)

"""The scheduler's own collections, against plain lists and sums."""

from hypothesis import given
from hypothesis import strategies as st

from kvplan.sim.scheduler.ordered import Heap, SortedInts
from kvplan.sim.scheduler.pages import PageCounter

KEYS = st.integers(-20, 20)


def drain(heap: Heap[int]) -> list[tuple[int, int]]:
    entries = []
    while heap.first is not None:
        entry = heap.pop()
        entries.append((entry.key, entry.item))
    return entries


@given(st.lists(KEYS | st.none(), max_size=200))
def test_a_heap_pops_the_least_key_with_its_item(pushes_and_pops: list[int | None]) -> None:
    heap: Heap[int] = Heap()
    held = []
    for item, key in enumerate(pushes_and_pops):
        if key is not None:
            heap.push(key, item)
            held.append((key, item))
        elif held:
            entry = heap.pop()
            assert entry.key == min(held)[0]
            held.remove((entry.key, entry.item))
    heap.keep(lambda item: item % 3 > 0)
    left = drain(heap)
    assert [key for key, _ in left] == sorted(key for key, item in held if item % 3)
    assert set(left) <= set(held)


def test_a_deep_heap_needs_no_recursion() -> None:
    for keys in (range(200_000), range(200_000, 0, -1)):
        heap: Heap[int] = Heap()
        for key in keys:
            heap.push(key, 0)
        assert heap.pop().key == min(keys)


@given(st.lists(KEYS), st.integers(0, 10), KEYS)
def test_sorted_ints_agree_with_a_list(values: list[int], removed: int, bound: int) -> None:
    ints = SortedInts()
    for value in values:
        ints.add(value)
    for value in values[:removed]:
        ints.remove(value)
    kept = values[removed:]
    assert (ints.values, ints.total) == (sorted(kept), sum(kept))
    assert ints.count_below(bound) == sum(value < bound for value in kept)


@given(
    st.sampled_from([1, 16, 64]),
    st.lists(st.integers(0, 500), min_size=1),
    st.integers(0, 200),
    st.integers(0, 200),
)
def test_pages_agree_with_counting_each_sequence(size: int, bases: list[int], start: int, ticks: int) -> None:
    def taken(end: int) -> int:
        return size * sum(len(range(0, b + end, size)) - len(range(0, b + start, size)) for b in bases)

    pages = PageCounter(size)
    for base in [*bases, 7]:
        pages.add(base)
    pages.remove(7)
    assert pages.growth(start, start + ticks) == taken(start + ticks)
    assert pages.step(start) == taken(start + 1)
    last = pages.last_clock(start, 10 * ticks)
    assert taken(last) <= 10 * ticks < taken(last + 1)

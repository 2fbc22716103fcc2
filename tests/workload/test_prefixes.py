from array import array
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from kvplan.workload.prefixes import block_prefixes, conversation_prefixes

BLOCK = 4


def tokens_of(prefix):
    return [(run, offset) for run, length in prefix for offset in range(length)]


def common(first, second):
    return next(
        (i for i, pair in enumerate(zip(first, second, strict=False)) if len(set(pair)) > 1),
        min(len(first), len(second)),
    )


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from([0, 1, 256, -1]), max_size=6), st.integers(0, BLOCK - 1)),
        max_size=12,
    )
)
def test_runs_share_exactly_what_the_blocks_share(rows):
    lengths = [max(1, len(ids) * BLOCK - unfilled) for ids, unfilled in rows]
    prefixes = block_prefixes([array("q", ids).tobytes() for ids, _ in rows], lengths, BLOCK)
    for a, b in combinations(range(len(rows)), 2):
        expected = min(common(rows[a][0], rows[b][0]) * BLOCK, lengths[a], lengths[b])
        assert common(tokens_of(prefixes[a]), tokens_of(prefixes[b])) == expected
    inner = {run for prefix in prefixes for run in prefix[:-1]}
    assert len(inner) == len(dict(inner)), "only a prompt's last run may be used in part"


def test_blocks_that_the_same_requests_share_are_one_run():
    blocks = [array("q", ids).tobytes() for ids in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 7])]
    prefixes = block_prefixes(blocks, [20, 20, 12], BLOCK)
    assert [[tokens for _, tokens in prefix] for prefix in prefixes] == [[8, 8], [8, 8], [8]]


def test_a_conversation_starts_anew_when_its_prompt_shrinks():
    prefixes = conversation_prefixes(["a", None, "a", "a", "a", "a"], [10, 99, 20, 30, 5, 8])
    assert prefixes == [((0, 10),), (), ((0, 20),), ((0, 20),), ((4, 5),), ((4, 5),)]

import pytest

from kvplan._errors import InputError
from kvplan._quantities import parse_bytes, parse_duration_ms, parse_tokens


@pytest.mark.parametrize(
    ("text", "tokens"),
    [(7, 7), ("4k", 4000), ("4 Ki", 4096), ("1.1K", 1100), ("1M", 10**6), ("100,000", 10**5), ("1e5", 10**5)],
)
def test_tokens(text, tokens):
    assert parse_tokens(text) == tokens


@pytest.mark.parametrize("text", ["", "k", "-1", "1.5", "4kb", "1,5k", "1,500k", "nan", "9" * 99, True, None])
def test_what_is_no_count_is_refused_by_name(text):
    with pytest.raises(InputError, match="--input"):
        parse_tokens(text, "--input")


@pytest.mark.parametrize(
    ("text", "size"), [("1.5TiB", 3 * 2**39), ("2TB", 2 * 10**12), ("512Gi", 2**39), (10000000, 10**7)]
)
def test_bytes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(("text", "ms"), [("50", 50), ("2s", 2000), ("1.5min", 90_000), ("250µs", 0.25)])
def test_durations(text, ms):
    assert parse_duration_ms(text) == ms


def test_a_size_that_has_lost_its_unit_is_refused():
    with pytest.raises(InputError, match="512GiB"):
        parse_bytes("512", "--host-ram")

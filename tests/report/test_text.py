import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvplan.report.text import format_seconds, format_share, printable, wrap_command

AWKWARD = [
    "serve --tp-size 8 --page-size 64 --context-length 4096 --enable-hisparse --disable-radix-cache",
    "{'top_k': 1024}",
    '{"a": "b c"}',
    "$(touch x)",
    "`id`",
    "a;b",
    "it's",
    "",
    "two  spaces",
    "a\\",
    "#x",
]


@pytest.mark.parametrize("width", [20, 40, 80, 200])
def test_a_wrapped_command_gives_a_real_shell_the_same_words(width, tmp_path):
    words = [word for number, value in enumerate(AWKWARD) for word in (f"--flag-{number}", value)]
    script = "\n".join(wrap_command(shlex.join(["printf", "%s\\0", *words]), width))
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, cwd=tmp_path).stdout
    assert printed.split("\0")[:-1] == words
    assert not list(tmp_path.iterdir())


@given(st.lists(st.text(" '\"\\-ab$", max_size=8), min_size=1, max_size=12), st.integers(10, 90))
def test_wrapping_never_changes_the_words(words, width):
    lines = wrap_command(shlex.join(words), width)
    assert shlex.split("".join([line[:-1] for line in lines[:-1]] + lines[-1:])) == words


def test_a_flag_stays_with_its_value():
    assert wrap_command("serve --tp-size 8 --page-size 64", 26) == [
        "serve --tp-size 8 \\",
        "  --page-size 64",
    ]


def test_what_a_terminal_would_obey_is_spelled_out():
    assert printable("a\x1b[2J\r\u202e\udcffé") == "a\\x1b[2J\\r\\u202e\\udcffé"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.0021, "2.1 ms"),
        (0.027, "27 ms"),
        (0.9999, "1.0 s"),
        (21.4, "21 s"),
        (900, "15 min"),
        (9000, "2.5 h"),
    ],
)
def test_durations(seconds, text):
    assert format_seconds(seconds) == text


def test_a_sliver_is_not_rounded_to_nothing():
    assert [format_share(share) for share in (0, 1e-6, 0.036, 0.8)] == ["0%", "<0.1%", "3.6%", "80%"]

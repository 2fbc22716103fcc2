"""Numbers, users' text and shell commands as every report shows them."""

import re

from kvplan._units import format_bytes

# Control characters, marks that reorder or break a line, and the halves of undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# One shell word with its quoting intact, so that a line is never broken inside quotes.
_SHELL_WORD = re.compile(r"""(?:\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^ \t\n])+""", re.DOTALL)
_QUOTATION_LINE = re.compile(r"  '([^']*)'((?: \\)?)")
_FLAG = re.compile(r"--?[A-Za-z]")


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey spelled out as an escape."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def wrap_command(command: str, width: int) -> list[str]:
    """Lines that paste as one command. A flag stays with its value, unless the two overrun a line."""
    room = width - len("   \\")
    pieces: list[str] = []
    for group in _flags_with_values(command):
        pieces += [" ".join(group)] if len(" ".join(group)) <= room else group
    lines: list[str] = []
    for piece in pieces:
        if lines and len(f"{lines[-1]} {piece} \\") <= width:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"  {piece}" if lines else piece)
    lines = [f"{line} \\" for line in lines[:-1]] + lines[-1:]
    return [part for line in lines for part in _split_quotation(line, width)]


def _split_quotation(line: str, width: int) -> list[str]:
    """A long quotation alone on its line, as several that the shell joins again: 'a '\\ and then 'b'."""
    found = _QUOTATION_LINE.fullmatch(line)
    if found is None or len(line) <= width:
        return [line]
    parts = [""]
    for words in re.split(r"(?<= )(?=-)", found[1]):
        if parts[-1] and len(f"  '{parts[-1]}{words}' \\") > width:
            parts.append("")
        parts[-1] += words
    return ("  '" + "'\\\n'".join(parts) + f"'{found[2]}").split("\n")


def command_pieces(command: str) -> list[str]:
    """The parts between which a line may break: each flag with its value."""
    return [" ".join(group) for group in _flags_with_values(command)]


def _flags_with_values(command: str) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in _SHELL_WORD.findall(command):
        if word == "\\\n":
            continue
        if groups and not _FLAG.match(word):
            groups[-1].append(printable(word))
        else:
            groups.append([printable(word)])
    return groups


def format_amount(value: float, unit: str) -> str:
    return format_bytes(value) if unit == "bytes" else f"{value:,.0f}"


def format_seconds(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    if seconds >= 0.9995:
        return f"{seconds:.0f} s" if seconds >= 9.95 else f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.00995 else f"{seconds * 1000:.1f} ms"


def format_ms(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else format_seconds(milliseconds / 1000)


def format_rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 10 else f"{tokens_per_s:.1f}"


def format_share(share: float) -> str:
    """A sliver is never rounded to nothing: 0% headroom and almost none are different news."""
    if share == 0:
        return "0%"
    if 0.995 <= share < 1:
        return ">99%"
    if abs(share) < 0.001:
        return "<0.1%" if share > 0 else "-0.1%"
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:,.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"

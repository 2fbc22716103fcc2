"""Units, and whole-number arithmetic on them."""

from typing import Final

KIB: Final = 1024
MIB: Final = 1024**2
GIB: Final = 1024**3
TIB: Final = 1024**4
NS_PER_MS: Final = 1_000_000
NS_PER_S: Final = 1_000_000_000


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


def format_bytes(size: float) -> str:
    if abs(size) >= 1000 * GIB:
        return f"{size / GIB:,.0f} GiB"
    if abs(size) >= GIB:
        return f"{size / GIB:.1f} GiB"
    return f"{size / MIB:.1f} MiB" if abs(size) >= MIB else f"{size:,.0f} B"

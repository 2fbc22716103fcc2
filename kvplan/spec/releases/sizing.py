"""How memory is sized, release by release."""

from dataclasses import dataclass

from kvplan.spec.releases.history import since


@dataclass(frozen=True, kw_only=True)
class SizingRules:
    sizing_cell_is_true_cell: bool = since("0.5.17")  # before: no fp8 scales, no HiSparse ratio

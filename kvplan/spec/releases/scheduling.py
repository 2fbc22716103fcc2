"""What the scheduler does, release by release."""

from dataclasses import dataclass

from kvplan.spec.releases.history import before, between, since


@dataclass(frozen=True, kw_only=True)
class SchedulingRules:
    decode_check_counts_pages: bool = since("0.4.4.post4")  # sglang#4602
    last_request_is_aborted: bool = since("0.5.10")  # before, it kills the server
    chunk_is_forced_without_room: bool = before("1.0.1")
    hisparse_decode_survives_retraction: bool = since("1.0.1")  # sglang#23704
    hisparse_unified_survives_retraction: bool = since("0.5.11")
    hisparse_reserves_transfer_buffers: bool = since("0.5.11")
    hisparse_leaks_on_first_token: bool = between("0.5.10", "0.5.11")
    admission_counts_session_rows: bool = since("0.5.12")

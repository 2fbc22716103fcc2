"""Features, defaults and flag spellings, release by release."""

from dataclasses import dataclass

from kvplan.spec.releases.history import since


@dataclass(frozen=True, kw_only=True)
class LaunchRules:
    has_disaggregation: bool = since("0.5.9")
    has_hisparse: bool = since("0.5.10")
    has_streaming_sessions: bool = since("0.5.10")

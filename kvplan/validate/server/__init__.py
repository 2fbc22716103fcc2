"""A plan held against a real server: its log, its saved replies, or its URL."""

from kvplan.validate.server.compare import check_server
from kvplan.validate.server.fetch import observe_server
from kvplan.validate.server.timeline import logged_timeline

__all__ = ["check_server", "logged_timeline", "observe_server"]

"""Predictions held against the real thing. Private: not part of the API."""

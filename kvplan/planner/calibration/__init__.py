"""Fitting a profile: memory to a start, and step times to a benchmark."""

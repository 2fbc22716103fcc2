"""Answers for people: terminal, plots, HTML, CSV. Private: not part of the API."""

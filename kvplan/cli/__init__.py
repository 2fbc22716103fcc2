"""The planner command. Private: not part of the API."""

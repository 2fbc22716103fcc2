"""What to choose: worst-case bounds, the search, the smallest fix. Private: not part of the API."""

"""What arrives: generators, trace readers, and the limits on traffic. Private: not part of the API."""

"""What happens: pools, prefix cache, schedulers, step times, the cluster. Private: not part of the API."""

"""What is deployed: models, GPUs, releases, flags, and their sizes. Private: not part of the API."""

"""How long a step takes: a roofline with a few fitted parameters. Private: not part of the API."""

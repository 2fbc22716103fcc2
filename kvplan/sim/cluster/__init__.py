"""Time and traffic around the schedulers: clients, routers, steps and KV transfers. Start at `replica.py`."""

"""SGLang's scheduler as a state machine without a clock. Start at `interface.py`."""

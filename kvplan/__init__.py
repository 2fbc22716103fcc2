"""Predict an SGLang server's memory, and choose launch flags that never overflow."""

"""Launch commands: reading them, writing them, and what SGLang makes of their flags."""

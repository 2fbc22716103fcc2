"""The part that runs inside SGLang's own interpreter, where kvplan is not installed.

It imports only itself (relatively), the standard library, SGLang, and what SGLang brings with it.
"""

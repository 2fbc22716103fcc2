"""A simulation's allocations, made again through tensor-backed allocators and SGLang's own."""

from kvplan.validate.allocators.check import check_allocators

__all__ = ["check_allocators"]

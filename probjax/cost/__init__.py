"""Counts of floating-point operations, read from a function's jaxpr."""

from probjax.cost._count import Step, UnknownCostError, Unroller, flops, total, values
from probjax.cost._declare import counting, declare
from probjax.cost._tracing import Size, Unknowns, is_array, name_unknowns

__all__ = ["UnknownCostError", "declare", "flops"]

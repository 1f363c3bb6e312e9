"""Checks of arguments that several modules share."""

from numbers import Integral
from typing import Any


def check_integer(name: str, value: Any, *, minimum: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:  # type: ignore[operator]
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function of a batch, got {value!r}")

"""Checks for distributions of your own."""

from probjax.testing._distribution import check_distribution

__all__ = ["check_distribution"]

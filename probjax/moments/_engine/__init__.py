"""Interprets a jaxpr, and picks the rule for each expression in it."""

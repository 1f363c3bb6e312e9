"""Bayesian neural networks and deep ensembles."""

"""Markov chain Monte Carlo over a network's weights, with the kernels of BlackJAX."""

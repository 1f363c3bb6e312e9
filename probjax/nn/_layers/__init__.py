"""Containers, latent layers, pooling, and wrappers around the weights of a model."""

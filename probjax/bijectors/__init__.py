"""Invertible maps with their log-determinants, as frozen pytrees."""

from probjax.bijectors._affine import Affine
from probjax.bijectors._bijector import Bijector, Inverse
from probjax.bijectors._compose import Compose
from probjax.bijectors._exp import Exp
from probjax.bijectors._sigmoid import Sigmoid
from probjax.bijectors._tanh import Tanh

__all__ = ["Affine", "Bijector", "Compose", "Exp", "Inverse", "Sigmoid", "Tanh"]

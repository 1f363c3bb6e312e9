"""Posteriors over the weights of a network, as pytrees that know nothing of Flax.

``Bayesian.with_posterior`` joins any of them to a model.
"""

from probjax.posteriors._gaussian import GaussianPosterior
from probjax.posteriors._mean_field import MeanField
from probjax.posteriors._point_mass import PointMass
from probjax.posteriors._posterior import WeightPosterior, Weights
from probjax.posteriors._sample_set import SampleSet, map_over_draws, suits_vmap, take_draw

__all__ = ["GaussianPosterior", "MeanField", "PointMass", "SampleSet", "WeightPosterior"]

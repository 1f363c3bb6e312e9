"""Stochastic modules: Flax modules called as ``module(x, *, key) -> (output, losses)``."""

from probjax.nn._bayesian.bayesianize import bayesianize
from probjax.nn._bayesian.blocks import (
    at_weights,
    bayesian_blocks,
    ensemble_of_draws,
    posterior_means,
)
from probjax.nn._bayesian.ensemble import Ensemble, separate_members
from probjax.nn._bayesian.fingerprint import Fingerprint, FlatModel
from probjax.nn._bayesian.freezing import Freezing
from probjax.nn._bayesian.linearized import Linearized
from probjax.nn._bayesian.mc_dropout import MCDropout, mc_dropout
from probjax.nn._bayesian.members import holds_members, mean_over_members, members_of
from probjax.nn._bayesian.module import Bayesian, pinned_draws
from probjax.nn._bayesian.moments import has_cheap_moments, output_points
from probjax.nn._bayesian.priors import Prior, centered_prior, scale_mixture_prior
from probjax.nn._bayesian.scales import MeanFieldArray, learned_scales, mean_field_arrays
from probjax.nn._equinox.mirror import is_equinox
from probjax.nn._flows.modules import (
    BlockAutoregressiveFlow,
    ContinuousFlow,
    CouplingFlow,
    Flow,
    InverseAutoregressiveFlow,
    MaskedAutoregressiveFlow,
)
from probjax.nn._layers.build import build
from probjax.nn._layers.deferred import Deferred
from probjax.nn._layers.latent import GaussianLatent, Latent
from probjax.nn._layers.noise import LearnedNoise
from probjax.nn._layers.penalties import (
    Regularized,
    regularize,
    skip_lp_regularization,
    weight_penalties,
)
from probjax.nn._layers.pooling import avg_pool, max_pool, max_unpool, pool_at, unpool
from probjax.nn._layers.projection import Projection, project_last_dim
from probjax.nn._layers.sequential import StochasticSequential
from probjax.nn._layers.trainable import Trainable, trainable
from probjax.nn._layers.weight_transforms import TransformedWeights, transform_weights, weight_noise
from probjax.nn._network.adapters import adapt, as_given, as_nnx
from probjax.nn._network.blueprint import Leaf, leaves_of
from probjax.nn._network.collect import add_loss, call_layer, collect_losses
from probjax.nn._network.modes import is_evaluating, start_training
from probjax.nn._network.network import AT_MEAN, Mode, Network
from probjax.nn._network.reuse import pin_draws
from probjax.nn._network.sharding import ShardParams, hand_back, place
from probjax.nn._network.signature import signature_of, spread, takes_key
from probjax.nn._network.state import (
    Fixed,
    holds,
    is_trainable,
    map_over_keys,
    modules_of,
    seeded,
    variables_of,
)
from probjax.nn._recurrence.recurrent import recurrent
from probjax.nn._summaries.summary import Summary, summary

__all__ = [
    "Bayesian",
    "BlockAutoregressiveFlow",
    "ContinuousFlow",
    "CouplingFlow",
    "Deferred",
    "Ensemble",
    "Flow",
    "GaussianLatent",
    "InverseAutoregressiveFlow",
    "Latent",
    "LearnedNoise",
    "MCDropout",
    "MaskedAutoregressiveFlow",
    "Projection",
    "Regularized",
    "StochasticSequential",
    "Summary",
    "Trainable",
    "TransformedWeights",
    "add_loss",
    "as_nnx",
    "avg_pool",
    "bayesianize",
    "build",
    "centered_prior",
    "collect_losses",
    "max_pool",
    "max_unpool",
    "mc_dropout",
    "pool_at",
    "project_last_dim",
    "recurrent",
    "regularize",
    "scale_mixture_prior",
    "skip_lp_regularization",
    "summary",
    "trainable",
    "transform_weights",
    "unpool",
    "weight_noise",
    "weight_penalties",
]

"""What inference on unconstrained space must know of a latent variable, beyond its support."""

from probjax.constraints import Constraint, real, unwrap_independent
from probjax.distributions._base import Distribution, IntervalWithAtoms
from probjax.distributions._base.batched import Batched
from probjax.distributions._combinators.transformed import TransformedDistribution
from probjax.distributions._continuous.von_mises import VonMises


def has_point_masses(support: Constraint) -> bool:
    """Whether single values have mass, which no smooth map would reach."""
    return support.is_discrete or isinstance(unwrap_independent(support), IntervalWithAtoms)


def is_circular(d: Distribution) -> bool:
    """Whether it is periodic on the whole line, so that its mass is 1 only over one turn."""
    return unwrap_independent(d.support) is real and _holds_an_angle(d)


def _holds_an_angle(d: Batched) -> bool:
    if isinstance(d, TransformedDistribution):
        return False
    return isinstance(d, VonMises) or any(map(_holds_an_angle, d._parts.values()))

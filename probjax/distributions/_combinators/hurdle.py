from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from probjax import special
from probjax.constraints import Constraint, IntervalSet
from probjax.distributions._base import Distribution, safe_multiply
from probjax.distributions._base.arithmetic import where_needed
from probjax.distributions._base.validation import nan_unless_valid
from probjax.distributions._combinators.composite import check_no_atoms
from probjax.distributions._combinators.truncated import Truncated
from probjax.distributions._combinators.zero_inflated import Gated


class Hurdle(Gated):
    """Hurdle model: 0 with probability ``gate``, else a value other than 0 from ``base``.

    Give exactly one of ``gate`` and its log-odds ``gate_logits``. A base of counts is truncated to
    the positive ones, so there may be fewer zeros than it has, unlike in ``ZeroInflated``.

    >>> from probjax import Poisson
    >>> print(f"{Hurdle(Poisson(0.1), gate=0.25).prob(0):.2f}")
    0.25
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_no_atoms(self.base, "Hurdle: base")
        whole = self.base._range("Hurdle")
        if whole.is_discrete and isinstance(whole.low, int | float) and whole.low < 0:
            raise ValueError(f"Hurdle: base must have no negative counts, got {self.base}")

    @property
    def support(self) -> Constraint:
        whole = self.base._range("Hurdle")
        return IntervalSet(0, whole.high, integer=True) if whole.is_discrete else super().support

    @property
    def _members(self) -> Sequence[Distribution]:
        zero, base = super()._members
        return zero, _Positive(base, 1, validate_args=False) if base.support.is_discrete else base

    def _log_prob(self, x: Array) -> Array:
        at_gate, past_gate = self._log_gates
        other = self._members[1].log_prob(jnp.where(x == 0, 1, x))
        return jnp.where(x == 0, at_gate, past_gate + other)

    def _entropy(self) -> Array:
        gate = self._choice
        return gate.entropy() + safe_multiply(gate.probs[..., 1], self._members[1].entropy())


class _Positive(Truncated):
    """Counts from 1 on. Their total is quicker from the mass at 0, unless that is nearly all."""

    def _log_total(self) -> Array:
        at_zero = self.base.log_prob(0)
        is_rare = (at_zero > -0.05) | (self.base._range("Hurdle").low < 0)
        usual = special.log1mexp(jnp.where(is_rare, -1, at_zero))
        total = where_needed(is_rare, lambda: self.base.log_sf(0), usual)
        return nan_unless_valid(total, total > -jnp.inf)

    def _over_total(self, log_value: Array, *points: Array) -> Array:
        return log_value - self._log_total()

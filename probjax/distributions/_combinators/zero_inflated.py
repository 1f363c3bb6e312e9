from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from probjax.constraints import extended_real, unit_interval
from probjax.distributions._base import Distribution, Param, param
from probjax.distributions._base.arithmetic import log_add_exp, log_sigmoid, safe_log, safe_log1m
from probjax.distributions._combinators.composite import Wrapper, check_univariate
from probjax.distributions._combinators.mixture import ListedMixture
from probjax.distributions._discrete.categorical import Categorical
from probjax.distributions._discrete.deterministic import Deterministic


class Gated(Wrapper, ListedMixture):
    """A mixture of a point mass at 0, whose weight is ``gate``, and a univariate ``base``."""

    gate: Param = param(unit_interval, default=None, kw_only=True, read="_read_gate")
    gate_logits: Param = param(extended_real, default=None, kw_only=True, read="_read_logits")
    _forms = ("gate", "gate_logits")

    def __post_init__(self) -> None:
        check_univariate(self.base, f"{type(self).__name__}: base")
        super().__post_init__()

    def _read_gate(self) -> Array:
        gate = vars(self)["gate"]
        return jax.nn.sigmoid(self.gate_logits) if gate is None else gate

    def _read_logits(self) -> Array:
        logits = vars(self)["gate_logits"]
        return jnp.log(self.gate) - jnp.log1p(-self.gate) if logits is None else logits

    @property
    def _log_gates(self) -> tuple[Array, Array]:
        """The logs of ``gate`` and of ``1 - gate``."""
        if vars(self)["gate"] is None:
            return log_sigmoid(self.gate_logits), log_sigmoid(-self.gate_logits)
        return safe_log(self.gate), safe_log1m(self.gate)

    @property
    def _choice(self) -> Categorical:
        if vars(self)["gate"] is None:
            logits = jax.nn.log_sigmoid(jnp.stack([self.gate_logits, -self.gate_logits], -1))
            return Categorical(logits=logits, validate_args=False)
        return Categorical(probs=jnp.stack([self.gate, 1 - self.gate], -1), validate_args=False)

    @property
    def _members(self) -> Sequence[Distribution]:
        zeros = jnp.zeros(self.batch_shape, self._float_dtype)
        return Deterministic(zeros, validate_args=False), self.base


class ZeroInflated(Gated):
    """Zero-inflated distribution: 0 with probability ``gate``, else from a univariate ``base``.

    Give exactly one of ``gate`` and its log-odds ``gate_logits``. With a continuous base,
    ``log_prob(0)`` is the log of ``gate``.

    >>> from probjax import Poisson
    >>> float(ZeroInflated(Poisson(4.0), gate=0.25).mean())
    3.0
    """

    def _log_prob(self, x: Array) -> Array:
        if not self.base.support.is_discrete:
            return super()._log_prob(x)
        from_base = self.base.log_prob(x)
        if vars(self)["gate"] is None:
            at_gate, past_gate = self._log_gates
            return log_add_exp(jnp.where(x == 0, at_gate, -jnp.inf), past_gate + from_base)
        # Without a gate the base's mass is factored out, since it may underflow.
        gate, is_mixed = self.gate, (x == 0) & (self.gate > 0)
        log_mass = jnp.where(is_mixed, from_base, jnp.where(x == 0, -from_base, -jnp.inf))
        mass = jnp.exp(jnp.minimum(log_mass, 80))
        total = jnp.where(is_mixed, gate + (1 - gate) * mass, 1 - gate + gate * mass)
        log_prob = safe_log(total) + jnp.where(is_mixed, 0, from_base)
        return jnp.where(log_prob == -jnp.inf, -jnp.inf, log_prob)  # With no slopes.

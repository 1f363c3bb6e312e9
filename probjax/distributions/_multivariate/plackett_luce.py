import jax
import jax.numpy as jnp
from jax import Array

from probjax._jaxpr import fused
from probjax._sharing import original
from probjax.constraints import log_weights, permutation, weights
from probjax.distributions._base import (
    Distribution,
    Param,
    Shape,
    divide,
    param,
    safe_log,
    variates,
)
from probjax.distributions._base.labels import pick
from probjax.special import row_max, row_sum

_GAP = 100  # Between logits: the lesser then has no chance that floats can see.


class PlackettLuce(Distribution):
    """Plackett-Luce distribution of rankings: items are drawn in turn, in proportion to ``scores``.

    A value lists the items' indices, best first. Give exactly one of ``scores`` and their logs,
    ``logits``. Items with a score of 0 come last, in any order.

    >>> print(f"{PlackettLuce([1.0, 2.0, 5.0]).prob([2, 0, 1]):.4f}")
    0.2083
    """

    scores: Param = param(weights, default=None, read="_read_scores")
    logits: Param = param(log_weights, default=None, kw_only=True, read="_read_logits")
    support = permutation
    _forms = ("scores", "logits")
    _may_overflow = False

    def _read_scores(self) -> Array:
        scores = vars(self)["scores"]
        return jnp.exp(self.logits) if scores is None else scores

    def _read_logits(self) -> Array:
        logits = vars(self)["logits"]
        return safe_log(self.scores) if logits is None else logits

    @property
    def event_shape(self) -> Shape:
        return vars(self)[next(iter(self.arg_constraints))].shape[-1:]

    @property
    def _finite_logits(self) -> Array:
        """With the greatest at 0, and those of ``-inf`` well below the rest."""
        logits = self.logits - jax.lax.stop_gradient(self.logits.max(-1, keepdims=True))
        is_last = logits == -jnp.inf
        least = jax.lax.stop_gradient(jnp.where(is_last, 0, logits).min(-1, keepdims=True))
        return jnp.where(is_last, least - _GAP, logits)

    def _sample(self, key: Array, shape: Shape) -> Array:
        # The order of arrival of exponential times with the scores as rates.
        log_times = jnp.log(variates.exponential(key, shape, self._float_dtype))
        return jnp.argsort(log_times - self._finite_logits)

    def _log_prob(self, x: Array) -> Array:
        d = self._replace(**{name: original(vars(self)[name], 1) for name in self.arg_constraints})
        given = vars(d)["scores"]
        scores = jnp.exp(d.logits - row_max(d.logits)[..., None]) if given is None else given

        def ranked(values: Array) -> Array:
            return pick(values[..., None, :], x)

        def from_scores() -> Array:
            terms = ranked(scores)
            onwards = jax.lax.cumsum(terms, terms.ndim - 1, reverse=True)
            return row_sum(_log_share(terms, onwards))

        def from_logits() -> Array:
            terms, is_last = ranked(d._finite_logits), ranked(d.logits) == -jnp.inf
            terms -= jax.lax.cumlogsumexp(terms, terms.ndim - 1, reverse=True)
            is_impossible = is_last[..., :-1] & ~is_last[..., 1:]
            return jnp.where(is_impossible, -jnp.inf, terms[..., :-1]).sum(-1)

        # The first is several times as quick, but a share may underflow.
        is_extreme = (scores < 1e-22) | (scores > 1e10)
        has_extreme = row_sum(is_extreme.astype(jnp.float32)).sum() > 0
        return jax.lax.cond(has_extreme, jax.checkpoint(from_logits), from_scores)

    def _mode(self) -> Array:
        return jnp.argsort(self.logits, descending=True)


@fused
def _log_share(part: Array, whole: Array) -> Array:
    return jnp.log(divide(part, whole))

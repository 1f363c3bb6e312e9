import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from probjax._checks import Values, as_array, eagerly
from probjax._pytree import alias
from probjax.constraints import Constraint, boolean, integer_interval
from probjax.distributions._base import ClassProbs
from probjax.distributions._base.arithmetic import safe_log1m
from probjax.distributions._base.batched import common_batch_shape
from probjax.distributions._base.labels import LabelDistribution, pick
from probjax.distributions._base.quadrature import Bound, Integrator, at_points
from probjax.distributions._base.validation import require, resolve_validate_args


class _Masks(Constraint):
    event_dim = 1

    def check(self, x: ArrayLike) -> Array:
        return boolean.check(x).all(-1) & jnp.any(x, -1)

    def __repr__(self) -> str:
        return "true or false for each class, and true for at least one"


class Categorical(ClassProbs, LabelDistribution):
    """Categorical distribution: class ``k`` in ``0, ..., K - 1`` has probability ``probs[..., k]``.

    ``probs`` need not sum to 1, nor ``exp(logits)``: both are normalised. An action mask rules
    out the classes where ``mask`` is false: their logits become ``-inf``, whatever they were, with
    no gradient.

    >>> int(Categorical(probs=[0.2, 0.5, 0.3]).mode())
    1
    >>> Categorical(logits=[0.0, 9.0, 0.0], mask=[True, False, True]).probs.tolist()
    [0.5, 0.0, 0.5]
    """

    _may_overflow = False
    _checked_by_log_prob = ("probs", "logits")
    event_shape = ()
    _log_prob = alias("_log_prob_of_class")
    _sample = alias("_sample_class")
    _entropy = alias("_class_entropy")

    def __init__(
        self,
        *,
        probs: Values | None = None,
        logits: Values | None = None,
        mask: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        # The mask is folded into the parameter, so it is no field.
        self._set(**{name: f.default for name, f in self._fields.items()})
        self._set(probs=probs, logits=logits, validate_args=validate_args)
        if mask is not None:
            self._check_one_of(self._forms)
            self._apply_mask(as_array(mask, "Categorical: mask"))
        self.__post_init__()

    def _apply_mask(self, mask: Array) -> None:
        name, never = ("logits", -jnp.inf) if self._from_logits else ("probs", 0.0)
        given = as_array(self._given, f"Categorical: {name}", may_overflow=True)
        if not mask.ndim or mask.shape[-1:] != given.shape[-1:]:
            raise ValueError(
                f"Categorical: mask must have the last axis of {name}, got shapes {mask.shape} "
                f"and {given.shape}"
            )
        common_batch_shape({name: given.shape[:-1], "mask": mask.shape[:-1]}, "Categorical")
        if (setting := resolve_validate_args(self.validate_args, "Categorical")) is not False:
            require(_Masks(), mask, "Categorical: mask", report=bool(setting))
        with eagerly():
            ruled_out = jnp.where(mask == 0, never, jnp.nan)
            self._set(**{name: jnp.where(mask == 1, given, ruled_out)})

    @property
    def support(self) -> Constraint:
        return integer_interval(0, self.num_classes - 1)

    def _cdf(self, x: Array) -> Array:
        return jnp.minimum(pick(jnp.cumsum(self.probs, -1), x), 1)

    def _sf(self, x: Array) -> Array:
        from_the_top = jnp.cumsum(self.probs[..., ::-1], -1)[..., ::-1]
        return jnp.minimum(pick(from_the_top, x + 1), 1)

    def _log_cdf(self, x: Array) -> Array:
        return self._log_mass(self._enumerate_support() <= x[..., None], self._sf(x))

    def _log_sf(self, x: Array) -> Array:
        return self._log_mass(self._enumerate_support() > x[..., None], self._cdf(x))

    def _log_mass(self, chosen: Array, rest: Array) -> Array:
        direct = self._log_expectation(jnp.where(chosen, 0, -jnp.inf).astype(rest.dtype))
        return jnp.where(rest < 0.5, safe_log1m(rest), direct)

    def _integrator(self, low: Bound, high: Bound) -> Integrator:
        classes = self.enumerate_support().astype(self._float_dtype)
        is_inside = (low < classes) & (classes <= high)
        return at_points(classes, jnp.where(is_inside, jnp.moveaxis(self.probs, -1, 0), 0))

    def _mean(self) -> Array:
        return (self.probs * self._enumerate_support()).sum(-1)

    def _variance(self) -> Array:
        return (self.probs * (self._enumerate_support() - self._mean()[..., None]) ** 2).sum(-1)

    def _mode(self) -> Array:
        return self._given.argmax(-1)

    def _enumerate_support(self) -> Array:
        return jnp.arange(self.num_classes)

import jax
import jax.numpy as jnp
from jax import Array

from probjax import samplers, special
from probjax._checks import eagerly
from probjax.constraints import Constraint, integer_interval, less_than_eq, nonnegative_integer
from probjax.distributions._base import Distribution, Param, Shape, param
from probjax.distributions._base.arithmetic import safe_divide
from probjax.distributions._discrete.binomial import enumerate_range
from probjax.distributions._discrete.summation import entropy_of_peak
from probjax.special import elementwise


class Hypergeometric(Distribution):
    """Hypergeometric distribution: the successes among draws without replacement.

    Of a ``population``, ``num_successes`` are successes, and ``num_draws`` are drawn. SciPy's
    ``hypergeom``. Its tails are the p-values of Fisher's exact test.

    >>> print(f"{Hypergeometric(52, 4, 5).sf(0):.4f}")  # An ace in a hand of poker.
    0.3412
    """

    population: Param = param(nonnegative_integer)
    num_successes: Param = param(nonnegative_integer)
    num_draws: Param = param(nonnegative_integer)

    def _further_constraints(self) -> dict[str, Constraint]:
        within = less_than_eq(self.population)._replace(text="at most population")
        return {"num_successes": within, "num_draws": within}

    @property
    def _counts(self) -> tuple[Array, Array, Array]:
        return self.population, self.num_successes, self.num_draws

    @property
    def _ends(self) -> tuple[Array, Array]:
        population, successes, draws = self._counts
        with eagerly():
            return jnp.maximum(draws - (population - successes), 0), jnp.minimum(successes, draws)

    @property
    def support(self) -> Constraint:
        return integer_interval(*self._ends)

    def _sample(self, key: Array, shape: Shape) -> Array:
        return samplers.hypergeometric(key, *self._counts, shape)

    def _log_prob(self, x: Array) -> Array:
        return special.log_hypergeometric(x, *self._counts)

    def _log_cdf(self, x: Array) -> Array:
        return _log_tail(*jax.lax.stop_gradient((x, *self._counts)), 0)

    def _log_sf(self, x: Array) -> Array:
        return _log_tail(*jax.lax.stop_gradient((x, *self._counts)), 1)

    def _mean(self) -> Array:
        return self.num_draws * safe_divide(self.num_successes, self.population)

    def _variance(self) -> Array:
        total, successes, draws = self._counts
        unused = safe_divide(total - draws, jnp.maximum(total - 1, 0))
        return self._mean() * safe_divide(total - successes, total) * unused

    def _skewness(self) -> Array:
        total, successes, draws = self._counts
        lean = (total - 2 * successes) / total * safe_divide(total - 2 * draws, total - 2)
        return lean / self._stddev()

    def _kurtosis(self) -> Array:
        total, successes, draws = self._counts
        mixed, split = (part / total * ((total - part) / total) for part in (successes, draws))
        leading = (total + 1) / total - 6 * (mixed + split)
        leading += 6 * mixed * split * (5 * total - 6) / (total - 1)
        value = leading * (total / (total - 2)) * (total / (total - 3)) / self._variance()
        # With 2 or 3 members the formula is 0 / 0, and there are just two outcomes.
        return jnp.where(total > 3, value, 1 / self._variance() - 6)

    def _mode(self) -> Array:
        total, successes, draws = self._counts
        return jnp.clip(jnp.floor((draws + 1) * (successes + 1) / (total + 2)), *self._ends)

    def _entropy(self) -> Array:
        return entropy_of_peak(self)

    def _enumerate_support(self) -> Array:
        return enumerate_range(self, *self._ends)


@elementwise
def _log_tail(x: Array, total: Array, successes: Array, draws: Array, upper: Array) -> Array:
    """The smaller tail, term by term from its largest. That takes about 6 standard deviations."""
    above = x + 0.5 > draws * (successes / total)
    k = x + above
    # A step outwards moves one count from each cell of a diagonal of the table to the other's.
    main, cross = (k, total - successes - (draws - k)), (successes - k, draws - k)
    a, d, b, c = (jnp.where(above, *pair) for pair in zip(cross + main, main + cross, strict=True))

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, term, rest = state
        term *= jnp.maximum(a - step, 0) / (b + step + 1) * ((d - step) / (c + step + 1))
        return step + 1, term, rest + term

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] > jnp.finfo(k.dtype).eps / 8 * (1 + state[2])).any()

    start = jnp.zeros((), jnp.int32), jnp.ones_like(k), jnp.zeros_like(k)
    rest = jax.lax.while_loop(unfinished, add, start)[2]
    tail = special.log_hypergeometric(k, total, successes, draws) + jnp.log1p(rest)
    return jnp.where(above == (upper == 1), tail, special.log1mexp(tail))

"""The pass over the training data that sums the curvature and the log-likelihood."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import wide_dtype
from probjax._devices import Placement
from probjax._jaxpr import with_fast_convolutions, with_safe_sums
from probjax._targets import match_targets, weighted_log_prob
from probjax._weighting import weighted
from probjax.inference._curvature import Chunk, Curvature, FullCurvature
from probjax.inference._directions import unwrapped
from probjax.inference._fisher import MAX_OUTPUTS, weights_for
from probjax.inference._kronecker import KroneckerCurvature
from probjax.inference._options import NAME, Options, checked_targets
from probjax.inference._row_model import RowModel, network_jit
from probjax.inference._rows import Rows, local, row_type, summed
from probjax.nn import Network
from probjax.posteriors import Weights
from probjax.prediction import padded_size, row_progress

_MAX_ELEMENTS = 2**22  # In what one call holds for all its examples and directions.
_MAX_ACTIVATIONS = 2**25  # In any array on the way, such as those of a frozen backbone.
# Kronecker factors are averages, for which many rows need few directions each. All are used for as
# many rows as these backward passes or these numbers allow, whichever is more.
_EXACT_PASSES, _EXACT_ELEMENTS = 2**12, 2**28
_FEW_ROWS = 64  # With many outputs, a whole matrix shares those passes among at least this many.
_CALLS_IN_FLOAT32 = 256  # After which the sums move to the host, in float64.


@dataclasses.dataclass
class Totals:
    """Sums over all examples.

    Attributes:
        score: The gradient of the log-likelihood, for the full curvature of a normal likelihood.
            It is empty if directions were random: a Newton step along one that they missed would
            have no bound.
        squares: Of the standardized residuals, for each feature of the noise that is tuned.
        targets: How many residuals each of those sums has, by weight.
    """

    curvature: Any
    score: Any
    log_likelihood: float
    squares: np.ndarray
    targets: np.ndarray

    def residual_scales(self) -> np.ndarray | None:
        """Each feature's root mean square, unless one is 0. One with no targets has that of all."""
        is_seen = self.targets > 0
        if not (is_seen.any() and self.squares[is_seen].all()):
            return None
        pooled = np.full_like(self.squares, self.squares.sum() / self.targets.sum())
        return np.sqrt(np.divide(self.squares, self.targets, out=pooled, where=is_seen))


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """How one call works: on ``rows`` examples, and ``directions`` of the ``total`` of each."""

    is_exact: bool
    total: int
    directions: int
    rows: int


class Accumulator:
    """Sums ``curvature`` over any rows, with one compiled program for each shape of example."""

    def __init__(
        self,
        curvature: Curvature,
        model: RowModel,
        placement: Placement,
        options: Options,
        noise_features: int,
    ) -> None:
        self._curvature, self._placement, self._options = curvature, placement, options
        self._seed = [
            *jax.random.key_data(options.key).tolist(),
            jax.process_index() * placement.is_distributed,
        ]
        self._noise_features, self._models = noise_features, {model.example_type: model}
        self._sizes = collections.Counter[tuple[RowModel, _Schedule]]()
        self._has_score = isinstance(curvature, FullCurvature) and model.directions.is_normal
        self._program = functools.cache(
            functools.partial(_program, curvature, self._has_score, noise_features)
        )

    def __call__(self, weights: Weights, network: Network, rows: Rows) -> Totals:
        with row_progress(NAME, rows.in_sight, self._options.progress) as report:
            return self._sum(weights, network, rows, report)

    def _sum(
        self, weights: Weights, network: Network, rows: Rows, report: Callable[[int], None]
    ) -> Totals:
        here = local(self._placement)
        fixed = weights, here.replicate(self._curvature.probes)
        signs, keys = np.random.default_rng(self._seed).spawn(2)
        known, is_exact = rows.in_sight, True
        score = {name: np.zeros(w.shape) for name, w in weights.items() if self._has_score}
        wide, sums, calls = (self._curvature.zeros(), score), None, 0
        log_likelihood, residuals = 0.0, np.zeros((2, self._noise_features))
        while rows.available(1):
            model = self._model_for(weights, network, rows.example()[0])
            schedule, last = self._schedule(model, rows.taken, known)
            is_exact &= schedule.is_exact
            count = rows.available(min(schedule.rows, last - rows.taken))
            # A short chunk is padded to the longest so far, and needs no program of its own.
            size = min(padded_size(count), schedule.rows)
            size = max(self._sizes[model, schedule], size + -size % here.shards)
            self._sizes[model, schedule] = size
            x, y, sample_weights, numbers = rows.take(count, size)
            if sums is None:
                dtype = self._curvature.dtype
                sums = here.replicate(jax.tree.map(lambda a, t=dtype: np.zeros(a.shape, t), wide))
            words = keys.integers(2**32, size=(count, 2), dtype=np.uint32)
            for start in range(0, schedule.total, schedule.directions):
                noise = _noise(model, schedule, start, words, signs)
                noise = jax.tree.map(lambda a, n=size: _padded(a, n), noise)
                is_counted = np.arange(size) < (0 if start else count)
                chunk = here.put_rows((x, y, sample_weights, noise, is_counted))
                sums, found = self._program(model, schedule.is_exact)(network, sums, *fixed, chunk)
            log_probs, sums_of_rows, outputs = (np.asarray(a)[:count] for a in found)
            for i in np.flatnonzero(~np.isfinite(log_probs)).tolist():
                row = jax.tree.map(lambda a, i=i: a[i, None], (y, sample_weights))
                _refuse(model, outputs[i], row, log_probs[i], numbers[i])
            report(rows.taken)
            log_likelihood += log_probs.sum(dtype=float)
            residuals += sums_of_rows.sum(0, float)
            if (calls := calls + 1) % _CALLS_IN_FLOAT32 == 0 or not rows.available(1):
                wide, sums = jax.tree.map(lambda a, b: a + np.asarray(b), wide, sums), None
        totals = Totals(*summed((*wide, log_likelihood, *residuals), self._placement))
        if summed(float(not is_exact), self._placement):
            totals.score = {}
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(totals.curvature)):
            raise ValueError(
                f"{NAME}: the curvature must be finite, but is not. Look for huge values in the "
                "data, and for operations of the model whose derivative is infinite"
            )
        return totals

    def _model_for(self, weights: Weights, network: Network, x: Any) -> RowModel:
        if (kind := row_type(x)) not in self._models:
            self._models[kind] = RowModel(weights, network, self._options.likelihood, x)
        return self._models[kind]

    def _schedule(self, model: RowModel, row: int, known: int) -> tuple[_Schedule, Any]:
        """That for the examples from ``row`` on, and the row at which it ends."""
        footprint = self._curvature.footprint(model.jacobian)
        random, last = self._random_directions(model.directions.count, footprint, row, known)
        total = random or model.directions.count
        groups = min(math.ceil(total * footprint / _MAX_ELEMENTS), total)
        at_a_time, shards = math.ceil(total / groups), local(self._placement).shards
        rows = min(
            _MAX_ELEMENTS // (at_a_time * footprint),
            _MAX_ACTIVATIONS // model.jacobian.activations,
            self._options.batch_size // shards,
        )
        return _Schedule(not random, total, at_a_time, max(rows, 1) * shards), last

    def _random_directions(
        self, whole: int, footprint: int, row: int, known: int
    ) -> tuple[int | None, float]:
        """How many an example gets in place of its ``whole``, if any, and up to which row.

        ``known`` rows were in sight at the start. If they are many, all get a few directions.
        """
        if self._options.num_samples:
            return self._options.num_samples, math.inf
        if whole > MAX_OUTPUTS:
            # Each direction adds only 1 to the rank of a whole matrix, so few rows need several.
            first = max(known, _FEW_ROWS)
            if isinstance(self._curvature, FullCurvature) and row < first:
                return _rounded_down(_EXACT_PASSES // first), first
            return 1, math.inf
        if whole == 1 or not isinstance(self._curvature, KroneckerCurvature):
            return None, math.inf
        passes = max(_EXACT_PASSES, _EXACT_ELEMENTS // footprint)
        if known * whole > 2 * passes:
            return _rounded_down(passes // known), math.inf
        last = max(passes // whole, known)
        return (None, last) if row < last else (1, math.inf)


def _program(
    curvature: Curvature, has_score: bool, noise_features: int, model: RowModel, is_exact: bool
) -> Callable[..., tuple[Any, tuple[Array, Array, Array]]]:
    """Adds a chunk to the sums, and gives its log-likelihoods, squared residuals and outputs."""

    def cotangents(output: Array, details: Any) -> Array:
        sample_weights, mixtures, words = details
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        mixtures = mixtures.astype(output.dtype)
        return model.directions.mixed(output, sample_weights, mixtures, key, is_exact).astype(
            output.dtype
        )

    @jax.vmap
    def fit(output: Array, y: Array, sample_weights: Any) -> tuple[Array, Array]:
        """An example's log-likelihood, and what it adds to ``squares`` and ``targets``."""
        d = model.distribution(output)
        y, own = match_targets(d, y, NAME, weights=sample_weights), weights_for(d, sample_weights)
        residuals = jnp.zeros((2, 0))
        if noise_features:
            normal: Any = unwrapped(d)
            squares = jnp.square((y - normal.loc) / normal.scale)
            both = jnp.stack([weighted(squares, own), weighted(jnp.ones_like(squares), own)])
            residuals = both.reshape(2, -1, noise_features).sum(1, wide_dtype(both.dtype))
        return weighted_log_prob(d, y, own, NAME).sum(), residuals

    def add(network: Network, sums: Any, weights: Weights, probes: Any, chunk: Any) -> Any:
        *batch, noise, is_counted = chunk
        x, *targets = jax.tree.map(lambda a: a[:, None], batch)
        examples = Chunk(model.jacobian, weights, network, x, (targets[1], *noise), cotangents)
        (outputs, added), score = curvature.sums(examples, probes), {}
        if has_score:
            score = jax.grad(lambda w: (is_counted * fit(examples.outputs(w), *targets)[0]).sum())(
                weights
            )
        sums = jax.tree.map(lambda a, b: a + b.astype(a.dtype), sums, (added, score))
        return sums, (*fit(outputs, *targets), outputs)

    return network_jit(with_safe_sums(with_fast_convolutions(add)), donates=True)


def _rounded_down(count: int) -> int:
    """To 3 binary digits, and at least 1, so that a few more rows seldom need another program."""
    dropped = max(count.bit_length() - 3, 0)
    return max(count >> dropped << dropped, 1)


def _noise(
    model: RowModel, schedule: _Schedule, start: int, words: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the mixtures that make its directions from ``start`` on, and a key's words."""
    count = schedule.directions
    if schedule.is_exact:  # Parts of one matrix, so of the same draws.
        return model.directions.mixtures(None, len(words), count, start), words
    weights = (start + np.arange(count) < schedule.total) / math.sqrt(schedule.total)
    mixtures = model.directions.mixtures(rng, len(words), count, start)
    return mixtures * np.float32(weights[:, None]), words + np.uint32(start)


def _padded(x: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def _refuse(model: RowModel, output: Any, targets: Any, log_prob: float, row: int) -> NoReturn:
    y, sample_weights = targets
    if np.isfinite(output).all():  # Raises for a target that is out of range.
        checked_targets(model.distribution(jnp.asarray(output)), y, sample_weights, [row], "data")
    raise ValueError(
        f"{NAME}: the log-likelihood and curvature must be finite, but row {row} of data "
        f"gives {log_prob}. Look for NaN or infinite values in the data and the model"
    )

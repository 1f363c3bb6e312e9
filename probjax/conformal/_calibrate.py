"""Calibration on held-out rows, and what it gives."""

import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._checks import (
    Shape,
    Values,
    as_array,
    as_key,
    check_choice,
    check_count,
    describe,
    drop_trailing_ones,
    is_traced,
)
from probjax._promotion import standard_promotion
from probjax._pytree import Pytree, static
from probjax._targets import match_targets
from probjax.conformal._groups import group_index, labels_of
from probjax.conformal._intervals import INTERVAL_SCORES, band_of
from probjax.conformal._quantile import conformal_quantiles
from probjax.conformal._sets import (
    SET_SCORES,
    class_log_probs,
    class_scores,
    family_of,
    has_classes,
    within,
)
from probjax.constraints import real
from probjax.distributions import (
    Distribution,
    Independent,
    Masked,
    OneHotCategorical,
    check_distribution_type,
)

_NAME = "calibrate"


@standard_promotion
def calibrate(
    distribution: Any,
    y: Values,
    level: float = 0.9,
    *,
    score: Literal["normalized", "cqr", "absolute", "lac", "aps", "raps"] | None = None,
    groups: Any = None,
    by_class: bool = False,
    joint: bool = False,
    key: Array | None = None,
    penalty: float = 0.01,
    free_classes: int = 1,
) -> "Calibrated":
    """Split conformal prediction (Papadopoulos and others 2002; Lei and others 2018).

    A new target that is exchangeable with these is covered with probability at least ``level``,
    however wrong the model is. The threshold is the ``ceil((n + 1) * level)``-th smallest of the
    ``n`` scores. If there are fewer, intervals are infinite and sets are full.

    >>> from probjax import Normal
    >>> calibrated = calibrate(Normal(jnp.zeros(7), 1.0), [1, -2, 3, -4, 5, -6, 7], level=0.75)
    >>> [round(float(end), 3) for end in calibrated.interval(Normal(10.0, 0.5))]
    [7.0, 13.0]

    Args:
        distribution: That predicted for rows which the model was not trained on, or the whole
            result of ``predict``. Targets that a ``Masked`` leaves out are ignored.
        y: The targets of those rows.
        level: The coverage to guarantee, between 0 and 1.
        score: For intervals: ``"normalized"``, the default, stretches both halves of the central
            interval about the median by a factor; ``"cqr"`` adds a margin to its ends; and
            ``"absolute"`` adds one to the median. For sets of classes: ``"lac"``, the default,
            takes all above some probability; ``"aps"`` takes the likeliest up to some total; and
            ``"raps"`` also penalizes large sets.
        groups: A label for each row, such as an integer or a string. Each group then has a
            threshold and a guarantee of its own (Mondrian conformal prediction).
        by_class: Whether each class has those, for class-conditional coverage.
        joint: Whether to cover all the targets of a row at once. By default each is on its own.
        key: Randomizes ``"aps"`` and ``"raps"``, which makes their coverage exact and not only at
            least ``level``. ``sets`` then needs a key too, and a set may be empty.
        penalty, free_classes: What ``"raps"`` adds for each class in a set, beyond that many.

    Returns:
        A pytree whose ``interval`` or ``sets`` takes the distribution predicted for new rows.
    """
    level, whole = _as_level(level), _as_distribution(distribution, _NAME)
    y = as_array(y, f"{_NAME}: y")
    if not y.ndim or not len(y):
        raise ValueError(f"{_NAME}: y must have at least one row, got shape {y.shape}")
    whole = whole if whole.batch_shape else whole.broadcast_to((len(y),))
    d, is_counted = _unwrapped(whole)
    if score is None:
        score = "lac" if has_classes(d) else "normalized"
    check_choice(score, INTERVAL_SCORES + SET_SCORES, "score", _NAME)
    _check_options(score, by_class, joint, key, penalty)
    check_count(free_classes, "free_classes", _NAME, minimum=0)

    classes, is_supported = 0, jnp.array(False)
    if score in SET_SCORES:
        y = match_targets(whole, y, _NAME)
        if isinstance(family_of(d), OneHotCategorical):
            y, is_counted = y.argmax(-1), is_counted[..., 0]
        y = y.reshape(len(y), *drop_trailing_ones(y.shape[1:])).astype(int)
        key = None if key is None else jax.random.fold_in(as_key(key, _NAME), 0)
        each = class_scores(class_log_probs(d, _NAME), score, key, penalty, free_classes)
        scores = _at_labels(each.reshape(*y.shape, classes := each.shape[-1]), y)
    else:
        band, targets = band_of(d, score, level), match_targets(whole, y, _NAME, within=real)
        scores = band.scores(targets).reshape(y.shape)
        is_outside = (~band.supports(targets) & is_counted).reshape(y.shape)
        scores, is_supported = _allowing_clipping(scores, is_outside)

    is_counted = is_counted.reshape(y.shape)
    if joint:
        scores, is_counted = _worst_of_each_row(scores, is_counted)
    labels = None if groups is None else labels_of(groups)
    # A cell has one threshold: that of a group, a place in the row, and a class.
    group = group_index(groups, labels, y.shape[:1], _NAME).reshape(-1, *[1] * (scores.ndim - 1))
    cell = group, *np.indices(scores.shape[1:]), *[y] * by_class
    sizes = len(labels or [None]), *scores.shape[1:], *[classes] * by_class
    threshold = conformal_quantiles(scores, is_counted, cell, sizes, level)
    if not is_traced(threshold) and np.isnan(threshold).any():
        row = np.argwhere(np.isnan(scores) & np.asarray(is_counted))[0, 0]
        raise ValueError(f"{_NAME}: distribution must have valid parameters, got NaN in row {row}")
    settings = _Settings(y.shape[1:], classes, joint, key is not None, float(penalty), free_classes)
    return Calibrated(
        threshold if labels else threshold[0], is_supported, level, score, labels, settings
    )


class _Settings(NamedTuple):
    shape: Shape  # Of the targets of one row.
    classes: int
    joint: bool
    is_randomized: bool
    penalty: float
    free_classes: int


class Calibrated(Pytree):
    """What ``calibrate`` returns: a conformal predictor for the same model.

    Attributes:
        threshold: The largest score that is covered. It has an axis for any groups, those of a
            row's targets unless they are ``joint``, and one for the classes if ``by_class``.
        level, score: As calibrated.
        groups: The labels along the first axis of ``threshold``, or ``None``.
    """

    threshold: Array
    _is_supported: Array  # Whether all the targets were in the support of their distributions.
    level: float = static()
    score: str = static()
    groups: tuple[Any, ...] | None = static()
    _settings: _Settings = static()

    def __repr__(self) -> str:
        threshold = describe(self.threshold)
        return f"Calibrated(level={self.level}, score={self.score!r}, threshold={threshold})"

    def interval(self, distribution: Any, *, groups: Any = None) -> tuple[Array, Array]:
        """The conformal prediction interval of each target, ends included.

        If all the targets of calibration were in the support, a finite interval is cut down to it.

        Args:
            distribution: That predicted for new rows, or the whole result of ``predict``.
            groups: The label of each row, if calibration had them. An unseen one gives an infinite
                interval.

        Returns:
            The lower and the upper ends, with rows shaped like those of the calibration's ``y``.
        """
        self._check_score(INTERVAL_SCORES, "interval")
        d = _unwrapped(_as_distribution(distribution, "interval"))[0]
        band = band_of(d, self.score, self.level)
        shape = self._paired_shape(band.low.shape, len(d.batch_shape), "interval")
        band = jax.tree.map(lambda x: x.reshape(shape), band)
        return band.interval(self._thresholds(groups, shape, "interval"), self._is_supported)

    def sets(self, distribution: Any, *, groups: Any = None, key: Array | None = None) -> Array:
        """The conformal prediction set of each target.

        Args:
            distribution, groups: As for ``interval``. An unseen group gives the full set.
            key: A new one for each call, if calibration was randomized.

        Returns:
            Whether each class is in the set, shaped ``(rows, classes)``; or for several targets in
            a row ``(rows, ..., classes)``. A ``Bernoulli`` has the classes 0 and 1.
        """
        self._check_score(SET_SCORES, "sets")
        d, own = _unwrapped(_as_distribution(distribution, "sets"))[0], self._settings
        if own.is_randomized != (key is not None):
            raise ValueError(
                f"sets: key must be given if and only if calibrate had one, got {describe(key)}"
            )
        log_probs = class_log_probs(d, "sets")
        if log_probs.shape[-1] != own.classes:
            raise ValueError(
                f"sets: distribution must have the {own.classes} classes of calibration, "
                f"got {log_probs.shape[-1]}"
            )
        shape = *self._paired_shape(log_probs.shape[:-1], len(d.batch_shape), "sets"), own.classes
        key = None if key is None else jax.random.fold_in(as_key(key, "sets"), 1)
        scores = class_scores(log_probs, self.score, key, own.penalty, own.free_classes)
        return within(scores.reshape(shape), self._thresholds(groups, shape, "sets"))

    def _check_score(self, scores: tuple[str, ...], caller: str) -> None:
        if self.score not in scores:
            raise TypeError(
                f"{caller}: calibration must have had one of the scores {scores}, got "
                f"{self.score!r}. Call {'sets' if caller == 'interval' else 'interval'} instead"
            )

    def _paired_shape(self, shape: Shape, batch_rank: int, caller: str) -> Shape:
        """``shape`` with the trailing axes of size 1 that the calibration's targets had."""
        rows, own = shape[: min(batch_rank, 1)], self._settings.shape
        if drop_trailing_ones(shape[len(rows) :]) == drop_trailing_ones(own):
            return rows + own
        if (
            not self._settings.joint
        ):  # One threshold for a whole row suits a sequence of any length.
            raise ValueError(
                f"{caller}: each row of distribution must have the shape {own} of those of "
                f"calibration, got {shape[len(rows) :]}"
            )
        return shape

    def _thresholds(self, groups: Any, shape: Shape, caller: str) -> Array:
        """Those of each row, to broadcast against ``shape``."""
        if (groups is None) != (self.groups is None):
            raise ValueError(
                f"{caller}: groups must be given if and only if calibrate had them, "
                f"got {describe(groups)}"
            )
        own_rank = len(self._settings.shape) + bool(self._settings.classes)
        rows = shape[:1] if len(shape) > own_rank else ()
        if groups is None:
            threshold = jnp.expand_dims(self.threshold, range(len(rows)))
        else:
            index = group_index(groups, self.groups, rows, caller)
            threshold = jnp.take(self.threshold, index, 0, fill_value=jnp.inf)
        return jnp.expand_dims(threshold, range(threshold.ndim, len(shape)))


def _as_level(level: Any) -> float:
    is_number = isinstance(level, numbers.Real) or getattr(level, "shape", None) == ()
    if not is_number or is_traced(level) or not 0 < level < 1:
        raise ValueError(
            f"{_NAME}: level must be one number between 0 and 1, such as 0.9, and not be traced, "
            f"got {describe(level)}"
        )
    # By its shortest decimal, float32's 0.9 is 0.9.
    return float(str(np.asarray(level)[()]) if hasattr(level, "dtype") else level)


def _check_options(score: str, by_class: Any, joint: Any, key: Any, penalty: Any) -> None:
    for name, flag in ("by_class", by_class), ("joint", joint):
        if not isinstance(flag, bool):
            raise TypeError(f"{_NAME}: {name} must be True or False, got {describe(flag)}")
    if by_class and (joint or score not in SET_SCORES):
        raise ValueError(
            f"{_NAME}: by_class needs joint=False and one of the scores {SET_SCORES}, "
            f"got {joint} and {score!r}"
        )
    if key is not None and score not in ("aps", "raps"):
        raise ValueError(f"{_NAME}: key needs score='aps' or 'raps', got {score!r}")
    if not (isinstance(penalty, numbers.Real) and 0 <= float(penalty) < math.inf):
        raise ValueError(f"{_NAME}: penalty must be finite and at least 0, got {describe(penalty)}")


def _as_distribution(prediction: Any, caller: str) -> Distribution:
    is_bare = isinstance(prediction, Distribution)
    d = prediction if is_bare else getattr(prediction, "distribution", prediction)
    check_distribution_type(d, f"{caller}: distribution")
    return d


def _unwrapped(d: Distribution) -> tuple[Distribution, Any]:
    """``d`` without any ``Independent`` or ``Masked``, and which numbers of a sample count."""
    is_counted: Any = np.ones(d.batch_shape + d.event_shape, bool)
    while isinstance(d, Independent | Masked):
        if isinstance(d, Masked):
            is_counted = is_counted & jnp.expand_dims(d.mask != 0, range(-len(d.event_shape), 0))
        d = d.base
    return d, is_counted


@jax.jit
def _at_labels(scores: Array, y: Array) -> Array:
    """NaN for a label out of range."""
    return jnp.where(y < 0, jnp.nan, jnp.take_along_axis(scores, y[..., None], -1)[..., 0])


@jax.jit
def _allowing_clipping(scores: Array, is_outside: Array) -> tuple[Array, Array]:
    """The scores, and whether intervals may be cut down to the support.

    Cutting them gives an infinite score to a new row that is the only one outside the support. The
    guarantee needs all rows to be scored alike, so such a row of calibration gets one too.
    """
    rows = is_outside.any(range(1, scores.ndim)).sum()
    return jnp.where(is_outside & (rows == 1), scores + jnp.inf, scores), rows == 0


@jax.jit
def _worst_of_each_row(scores: Array, is_counted: Array) -> tuple[Array, Array]:
    axes = range(1, scores.ndim)
    worst = scores.max(axes, initial=-jnp.inf, where=is_counted)
    has_nan = (is_counted & jnp.isnan(scores)).any(axes)  # XLA's maximum may drop it.
    return jnp.where(has_nan, jnp.nan, worst), is_counted.any(axes)

"""Pictures of distributions, predictions and training. They need matplotlib.

Each function draws on ``ax``, by default the current axes, and returns it. Further keywords, such
as ``label`` and ``color``, go to the main line, so that several calls can share one picture.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from probjax import metrics
from probjax._checks import check_count, drop_trailing_ones, require_extra
from probjax._targets import as_univariate
from probjax.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Normal,
    check_distribution_type,
)
from probjax.metrics import central_interval
from probjax.nn import bayesian_blocks
from probjax.prediction import Prediction
from probjax.training import FitResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["density", "history", "predictive", "reliability", "risk_coverage", "signal_to_noise"]

_POINTS, _GRID = 400, 120  # Along a curve, and along each side of a contour plot.
_MAX_CURVES = 20
_LEVELS = np.array([0.001, *np.linspace(0.05, 0.95, 37), 0.999])


def density(
    distribution: Distribution,
    *,
    limits: Sequence[Any] | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Plots the density or mass of each member of a batch, or a bivariate density's contours.

    Args:
        distribution: Up to 20 univariate ones, or a single one with event shape ``(2,)``. An event
            shape of ``(1,)`` counts as univariate.
        limits: ``(low, high)``, or for contours a pair of those. By default nearly all the mass.
        ax: Where to draw.
        style: For ``Axes.plot``, or ``Axes.contourf``. ``label`` may be a list, with one for each
            member of the batch.

    Returns:
        The axes.
    """
    check_distribution_type(distribution, "plot.density: distribution")
    ax, d, count = _axes(ax), distribution._prepare()[0], math.prod(distribution.batch_shape)
    if d.event_shape == (2,) and count == 1:
        return _contours(ax, d.reshape(()), limits, style)
    if d.event_shape not in ((), (1,)) or not 1 <= count <= _MAX_CURVES:
        raise ValueError(
            f"plot.density: distribution must be a batch of 1 to {_MAX_CURVES} univariate ones, or "
            f"one with event shape (2,), got batch shape {d.batch_shape} and event shape "
            f"{d.event_shape}. Index it to choose some"
        )
    d = d.reshape(-1)
    quantiles = _quantiles(d)
    low, high = _extent(quantiles) if limits is None else _limits(limits, (2,))
    x = _grid(d, quantiles, low, high)
    if d.support.is_discrete:
        style = _styled(style, marker="o", markersize=4, linestyle=":")
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    heights = np.asarray(d.prob(x.reshape(-1, 1, *d.event_shape)))
    ax.update_datalim([(low, 0), (high, 0)])
    ax.plot(x, np.where(np.isfinite(heights), heights, np.nan), **style)
    ax.set(xlabel="value", ylabel="probability" if d.support.is_discrete else "density")
    return _finish(ax, style)


def predictive(
    x: ArrayLike,
    prediction: Prediction,
    *,
    level: float = 0.95,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Plots the posterior predictive mean against ``x``, with two bands of uncertainty.

    The outer band is the central interval for a new target. The inner one is the epistemic part:
    the interval of a normal with the variance of the mean. The rest is aleatoric.

    Args:
        x: One number for each row, in any order.
        prediction: From ``predict``, with one real target for each row.
        level: The probability in each band.
        ax: Where to draw.
        style: For the line of the mean.

    Returns:
        The axes.
    """
    if not isinstance(prediction, Prediction):
        raise TypeError(
            "plot.predictive: prediction must be what predict returns, "
            f"got {type(prediction).__name__}"
        )
    if isinstance(prediction.distribution, Categorical | Bernoulli):
        raise TypeError("plot.predictive: prediction must be of real values or counts, got classes")
    ax, x, d = _axes(ax), np.asarray(x), as_univariate(prediction.distribution, "plot.predictive")
    if {drop_trailing_ones(s) for s in (x.shape, d.batch_shape)} != {drop_trailing_ones((x.size,))}:
        raise ValueError(
            "plot.predictive: x and prediction must each have one number for each row, got shapes "
            f"{x.shape} and {d.batch_shape}. For one of several targets, pass "
            "jax.tree.map(lambda a: a[:, i], prediction)"
        )
    low, high = central_interval(d, level, "plot.predictive")
    reach = central_interval(Normal(), level, "plot.predictive")[1] * prediction.epistemic**0.5
    columns = (x, d.mean(), low, high, reach)
    x, mean, bottom, top, radius = (np.ravel(c)[np.argsort(x, None)] for c in columns)
    (line,) = ax.plot(x, mean, **_styled(style, label="mean"))
    bands = {
        "epistemic": (mean - radius, mean + radius, 0.35),
        "epistemic and aleatoric": (bottom, top, 0.15),
    }
    for name, (lower, upper, alpha) in bands.items():
        label = f"{name}, {100 * level:g}%"
        ax.fill_between(x, lower, upper, color=line.get_color(), alpha=alpha, lw=0, label=label)
    ax.legend(fontsize="small")
    return ax


def reliability(
    distribution: Distribution,
    y: ArrayLike,
    *,
    num_bins: int = 15,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Plots a reliability diagram. Points below the diagonal show overconfidence.

    For classes, it is the accuracy in each bin of confidence, with a dot whose area grows with the
    bin's size. For other targets, it is the coverage of ``num_bins`` central intervals.

    Args:
        distribution, y: The prediction and the targets.
        num_bins: Of equal width between 0 and 1. Empty ones are left out.
        ax: Where to draw.
        style: For ``Axes.plot``.

    Returns:
        The axes.
    """
    check_count(num_bins, "num_bins", "plot.reliability")
    ax = _axes(ax)
    if isinstance(distribution, Categorical | Bernoulli):
        curve = np.asarray(metrics.calibration_curve(distribution, y, num_bins=num_bins))
        stated, found, size = curve[:, curve[2] > 0]
        areas = 8 + 200 * size / size.sum()
        ax.set(xlabel="confidence", ylabel="accuracy")
    else:
        stated, areas = (np.arange(num_bins) + 0.5) / num_bins, 16
        found = [metrics.interval_coverage(distribution, y, level=level) for level in stated]
        ax.set(xlabel="probability of the central interval", ylabel="share of targets in it")
    (line,) = ax.plot(stated, found, **style)
    ax.scatter(stated, found, areas, color=line.get_color(), linewidths=0, clip_on=False)
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1, zorder=0)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    return _finish(ax, style)


def risk_coverage(
    distribution: Distribution,
    y: ArrayLike,
    *,
    uncertainty: ArrayLike | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Plots the risk-coverage curve of selective prediction: ``metrics.risk_coverage``.

    Args:
        distribution, y: The prediction and the targets.
        uncertainty: One for each target, such as ``p.epistemic``. By default the prediction's own.
        ax: Where to draw.
        style: For ``Axes.plot``.

    Returns:
        The axes.
    """
    ax = _axes(ax)
    ax.plot(*metrics.risk_coverage(distribution, y, uncertainty=uncertainty), **style)
    risk = "error rate" if isinstance(distribution, Categorical | Bernoulli) else "squared error"
    ax.set(xlabel="share of predictions kept, most certain first", ylabel=risk, xlim=(0, 1))
    return _finish(ax, style)


def history(
    result: FitResult | Mapping[str, Sequence[float]],
    names: str | Sequence[str] = "loss",
    *,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Plots learning curves: the named metrics by epoch, and dashed, those of validation.

    Args:
        result: What ``fit`` returned, or its ``history``.
        names: The metrics to draw.
        ax: Where to draw.
        style: For every line. A ``label`` goes in front of the names.

    Returns:
        The axes.
    """
    curves = result.history if isinstance(result, FitResult) else result
    if not isinstance(curves, Mapping):
        raise TypeError(
            "plot.history: result must be what fit returns, or its history, "
            f"got {type(result).__name__}"
        )
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= set(curves):
        raise ValueError(f"plot.history: names must be among {list(curves)}, got {names}")
    ax, prefix = _axes(ax), f"{style.pop('label')}: " if "label" in style else ""

    def draw(name: str, **look: Any) -> Any:
        values = curves[name]
        look = _styled(_styled(style) | look, marker="o" if len(values) == 1 else None)
        return ax.plot(range(1, len(values) + 1), values, label=prefix + name, **look)[0]

    for name in names:
        line = draw(name)
        if f"val_{name}" in curves and f"val_{name}" not in names:
            draw(f"val_{name}", color=line.get_color(), linestyle="--")
    ax.set(xlabel="epoch", ylabel=names[0] if len(names) == 1 else None)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.legend()
    return ax


def signal_to_noise(
    model: Any, *, num_bins: int = 50, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Plots each layer's histogram of the weights' signal-to-noise ratio, ``|mean| / std``.

    Weights below 1, left of the dashed line, are mostly noise (Blundell and others 2015). Beyond
    10 layers, all share one histogram.

    Args:
        model: A Bayesian model, or a module that holds some.
        num_bins: Of equal width on a logarithmic axis. The first also counts all that is below it.
        ax: Where to draw.
        style: For ``Axes.stairs``.

    Returns:
        The axes.
    """
    check_count(num_bins, "num_bins", "plot.signal_to_noise")
    layers: dict[str, list[np.ndarray]] = {}
    for prefix, block in bayesian_blocks(model, "plot.signal_to_noise").items():
        for name, q in block.posterior().items():
            ratios = np.abs(np.ravel(q.loc)) / np.ravel(q.scale)
            layers.setdefault((prefix + name).rpartition("/")[0] or "weights", []).append(ratios)
    groups = {name: np.concatenate(arrays) for name, arrays in layers.items()}
    every = np.concatenate(list(groups.values()))
    ax, groups = _axes(ax), groups if len(groups) <= 10 else {"weights": every}
    seen = np.append(every[np.isfinite(every) & (every > 0)], [0.5, 2])
    low = np.clip(np.quantile(seen, 0.005), 1e-3, 0.5)  # Unused weights sink to 1e-30 and below.
    edges = np.geomspace(low, seen.max(), num_bins + 1)
    for name, ratios in groups.items():
        counts = np.histogram(np.clip(ratios, edges[0], edges[-1]), edges)[0]
        ax.stairs(counts / len(ratios), edges, **_styled(style, label=name, linewidth=1.5))
    ax.axvline(1, color="0.6", linestyle="--", linewidth=1, zorder=0)
    ax.set(xscale="log", xlabel="|mean| / standard deviation", ylabel="share of a layer's weights")
    ax.legend()
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    require_extra("matplotlib.axes", "plot", "probjax.plot")
    from matplotlib.axes import Axes

    if ax is None:
        from matplotlib import pyplot

        return pyplot.gca()
    if not isinstance(ax, Axes):
        raise TypeError(f"plot: ax must be one matplotlib Axes, got {type(ax).__name__}")
    return ax


def _styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """``style`` over ``defaults``, with short names such as ``ls`` spelled out so as to replace."""
    from matplotlib import cbook, lines

    return defaults | cbook.normalize_kwargs(style, lines.Line2D)


def _finish(ax: "Axes", style: Mapping[str, Any]) -> "Axes":
    if "label" in style:
        ax.legend()
    return ax


def _quantiles(d: Distribution) -> np.ndarray:
    """A row for each of ``_LEVELS``, and a column for each member of the batch."""
    try:
        return np.asarray(d.icdf(_LEVELS[:, None]), float)
    except NotImplementedError:
        draws = np.reshape(d.sample(jax.random.key(0), 10_000), (10_000, -1))
        return np.quantile(draws, _LEVELS, axis=0)


def _extent(quantiles: np.ndarray) -> np.ndarray:
    """The ends of an axis that shows nearly all the mass, short of a heavy tail."""
    low, lower, upper, high = quantiles[[0, 1, -2, -1]]
    reach = np.where(upper > lower, upper - lower, np.inf)
    return np.array([np.maximum(low, lower - reach).min(), np.minimum(high, upper + reach).max()])


def _grid(d: Distribution, quantiles: np.ndarray, low: float, high: float) -> np.ndarray:
    """Even points, and the quantiles, which find a peak that would fit between those."""
    x, step = np.linspace(low, high, 2 * _POINTS + 1, retstep=True)
    is_shown = (low <= quantiles) & (quantiles <= high)
    if d.support.is_discrete:
        return np.union1d(np.round(x[::2]), np.round(quantiles[is_shown]))
    # A density may have a pole at either end of its support, so the points stay a step away.
    values = quantiles.reshape(quantiles.shape + d.event_shape)
    is_shown &= np.asarray(d.support.check(values - step) & d.support.check(values + step))
    return np.union1d(x[1::2], quantiles[is_shown])


def _contours(ax: "Axes", d: Distribution, limits: Any, style: dict[str, Any]) -> "Axes":
    if limits is None:
        low, high = np.quantile(d.sample(jax.random.key(0), 10_000), [0.005, 0.995], axis=0)
        limits = np.stack([low - (high - low) / 8, high + (high - low) / 8], 1)
    x, y = np.meshgrid(*(np.linspace(a, b, _GRID) for a, b in _limits(limits, (2, 2))))
    heights = np.asarray(d.prob(np.stack([x.ravel(), y.ravel()], -1))).reshape(x.shape)
    palette: dict[str, Any] = {} if "colors" in style else {"cmap": "Blues"}
    ax.contourf(x, y, heights, **{"levels": 12, **palette, **style})
    return ax


def _limits(limits: Any, shape: tuple[int, ...]) -> np.ndarray:
    ends = np.asarray(limits, float)
    if ends.shape != shape or not (np.isfinite(ends).all() and (np.diff(ends) > 0).all()):
        form = "(low, high)" if shape == (2,) else "((low, high), (low, high))"
        raise ValueError(f"plot.density: limits must be {form}, finite and rising, got {limits!r}")
    return ends

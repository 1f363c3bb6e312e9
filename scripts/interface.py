"""Lists the public interface, one name a line. ``python -m scripts.interface`` rewrites the list.

A released line may gain optional arguments. It is never removed or otherwise changed.
"""

import inspect
import re
from pathlib import Path

import probjax as pj
import probjax.sklearn
from probjax.nn._layers.hooks import Record
from probjax.nn._summaries.layer_costs import Row

LIST = Path(__file__).parents[1] / "tests" / "interface.txt"

# What a function returns, and abstract bases: their attributes are public, their constructors not.
RESULTS = {
    *("Bayesian", "Flow", "Regularized", "Summary", "Trainable", "TransformedWeights"),
    *("FitResult", "LogPosterior", "Prediction", "TrainState", "CalibrationCurve", "RiskCoverage"),
    *("MCDropout", "Calibrated"),
}
# Users' subclasses define these, so they are public despite the underscore.
HOOKS = {
    "Distribution": (
        "_sample _sample_and_log_prob _log_prob _cdf _log_cdf _sf _log_sf _icdf _isf _mean "
        "_variance _stddev _covariance _skewness _kurtosis _mode _entropy _enumerate_support "
        "_further_constraints"
    ),
    "ExponentialFamily": "_natural_params _log_normalizer _mean_carrier_measure",
    "Bijector": (
        "_forward_and_log_det _inverse_and_log_det _forward_event_shape _inverse_event_shape"
    ),
}
# There for Flax, SymPy or scikit-learn, not for users.
FOR_LIBRARIES = {
    *("default_assumptions", "graphdef", "initialize_carry", "num_feature_axes", "set_view"),
    *("set_fit_request", "set_predict_request", "set_score_request"),
}
PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__"}
# Reached through results, and so without a public name.
PARTS = {"probjax.nn.StochasticSequential.record()": Record, "probjax.nn.Summary[name]": Row}


class Named(str):
    """A default, shown by its name: the ``repr`` of a function has an address in it."""

    __repr__ = str.__str__


def signature(f):
    def plain(p):
        default = p.default
        if default is not p.empty and callable(default):
            default = Named(default.__name__)
        return p.replace(annotation=p.empty, default=default)

    parameters = inspect.signature(f).parameters.values()
    return str(inspect.Signature([plain(p) for p in parameters if p.name not in ("self", "cls")]))


def is_ours(cls):
    return cls.__module__.startswith("probjax.")


def members(cls, public):
    """Those that no public base class has."""
    bases = [base for base in cls.__mro__[1:] if any(base is x for x in public)]
    hooks = HOOKS.get(cls.__name__, "").split()
    names = {name for c in filter(is_ours, cls.__mro__) for name in vars(c)}
    names = {name for name in names if name in PROTOCOLS or not name.startswith("_")}
    names -= {name for base in bases for name in dir(base)}
    attributes = inspect.cleandoc(cls.__doc__).partition("\nAttributes:\n")[2].split("\n\n")[0]
    names |= set(re.findall(r"^    (\w+):", attributes, re.M))
    if cls.__name__ in RESULTS or cls in (*PARTS.values(), pj.moments.MuVar):
        names |= {name for name in inspect.get_annotations(cls) if not name.startswith("_")}
    for name in sorted(names.union(hooks) - FOR_LIBRARIES):
        member = getattr(cls, name) if name in hooks else getattr(cls, name, None)
        yield name + (signature(member) if inspect.isroutine(member) else "")


def describe(path, value, public):
    if not inspect.isclass(value) or not is_ours(value):
        is_function = inspect.isroutine(value) or hasattr(value, "__wrapped__")
        yield path + (signature(value) if is_function else "")
        if is_ours(type(value)) and callable(value) and not is_function:
            yield from (f"{path}.{member}" for member in members(type(value), public))
        return
    is_made = value.__name__ in RESULTS or issubclass(value, BaseException)
    is_made |= getattr(value, "_is_protocol", False)
    constructor = value.__new__ if value.__init__ is object.__init__ else value.__init__
    yield f"class {path}" + ("" if is_made else signature(constructor))
    yield from (f"{path}.{member}" for member in members(value, public))


def lines():
    modules = [pj, *(m for name in pj.__all__ if inspect.ismodule(m := getattr(pj, name)))]
    modules.append(probjax.sklearn)  # Not in `__all__`, since it needs an extra.
    found = {f"{m.__name__}.{n}": getattr(m, n) for m in modules for n in sorted(m.__all__)}
    first = {}
    for path, value in found.items():
        if (home := first.setdefault(id(value), path)) != path:
            yield f"{path} is {home}"
        else:
            yield from describe(path, value, found.values())
    for path, cls in PARTS.items():
        yield from (f"{path}.{member}" for member in members(cls, ()))


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in lines()), "utf-8")

"""The time of `log_prob`, of KL divergences and of their gradients, beside other JAX libraries.

Targets, as probjax's time over NumPyro's: a geometric mean of at most 0.8 for values and for
gradients, no case above 1.3, and at most 1.5 for compiling. The libraries take turns in one
process. One that is not installed, lacks a case or gets another result is left out.
"""

import argparse
import contextlib
import re
import statistics
import sys
import time

import jax
import numpy as np
from common import hardware, table
from density_cases import CASES, DIVERGENCES
from density_peers import LIBRARIES

MODES = ["value", "gradient"]
TURNS, SECONDS_PER_TURN = 15, 0.004
COMMON = "Normal|StudentT|Gamma|Beta,|Poisson|Bernoulli from|Categorical,|Mixture of n|KL Normal"


def program(library, case, mode):
    """The function to time. A gradient is that of the sum, in all real parameters."""
    makers, divergence = library
    make = makers[case.family.partition(",")[0]]

    def value(parameters, other):
        if isinstance(case.values, str):
            return divergence(make(*parameters), makers[case.values.partition(",")[0]](*other))
        return make(*parameters).log_prob(other)

    def gradient(parameters, other):
        def total(reals):
            return value([reals.get(i, p) for i, p in enumerate(parameters)], other).sum()

        reals = {i: p for i, p in enumerate(parameters) if p.dtype.kind == "f"}
        return jax.value_and_grad(total)(reals)

    return {"value": value, "gradient": gradient}[mode]


def compiled(function, arguments):
    """The compiled function, and the seconds from an empty cache to there."""
    jax.clear_caches()
    start = time.perf_counter()
    function = jax.jit(function).lower(*arguments).compile()
    return function, time.perf_counter() - start


def fastest_call(function, arguments):
    times = []
    while sum(times) < SECONDS_PER_TURN:
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def agree(ours, theirs):
    """Whether it is the same function. A peer may lose its accuracy at a few points."""
    return ours.shape == theirs.shape and np.isclose(ours, theirs, 1e-3, 1e-3).mean() > 0.9


def may_hang(function, layout):
    """Before jax 0.11.1, two LAPACK calls on batches of matrices can deadlock."""
    calls = function.as_text().count('custom_call_target="lapack')
    return layout == "own" and calls > 1 and jax.__version_info__ < (0, 11, 1)


def compare(libraries, case, layout, mode):
    """``{library: {"seconds": ..., "compile": ...}}``."""
    arguments, functions, results = jax.device_put(case.arguments(layout)), {}, {}
    for name, library in libraries.items():
        try:
            function, seconds = compiled(program(library, case, mode), arguments)
        except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
            is_missing = isinstance(error, AttributeError | KeyError)
            if name == "probjax" or (name == "NumPyro" and not is_missing):
                raise
            continue
        if name in ("probjax", "NumPyro") or not may_hang(function, layout):
            functions[name], results[name] = function, seconds
    if mode == "value":
        ours = functions["probjax"](*arguments)
        functions = {n: f for n, f in functions.items() if agree(ours, f(*arguments))}
    turns = [{n: fastest_call(f, arguments) for n, f in functions.items()} for _ in range(TURNS)]
    times = {name: min(turn[name] for turn in turns) for name in functions}
    return {name: {"seconds": times[name], "compile": results[name]} for name in functions}


def measure(names=tuple(LIBRARIES), only=""):
    """Yields a row for each case and layout whose label matches ``only``."""
    libraries = {}
    for name in dict.fromkeys(["probjax", *names]):
        with contextlib.suppress(ImportError):
            libraries[name] = LIBRARIES[name]()
    compiled(lambda x: x + 1, [0.0])  # Starts the compiler.
    for name, case in (CASES | DIVERGENCES).items():
        for layout in case.layouts:
            if re.search(only, label := f"{name}, {layout}"):
                values = compare(libraries, case, layout, "value")
                gradients = compare({n: libraries[n] for n in values}, case, layout, "gradient")
                yield label, {"value": values, "gradient": gradients}


def ratio(results, peer, quantity="seconds"):
    return results["probjax"][quantity] / results[peer][quantity] if peer in results else None


def _pair(values, form):
    return " / ".join("" if x is None else form.format(x) for x in values).strip(" /")


def cells(row, peers):
    """Each as value / gradient: probjax's time, its ratio to each peer's, and that of compiling."""
    return [
        _pair((1e6 * row[mode]["probjax"]["seconds"] for mode in MODES), "{:,.0f}"),
        *(_pair((ratio(row[mode], peer) for mode in MODES), "{:.2f}") for peer in peers),
        _pair((ratio(row[mode], "NumPyro", "compile") for mode in MODES), "{:.1f}"),
    ]


def _peers(rows):
    return [p for p in list(LIBRARIES)[1:] if any(p in row["value"] for row in rows.values())]


def summary(rows):
    """The geometric mean and the largest of probjax's ratios to each peer."""
    lines = []
    for peer in _peers(rows):
        line = [peer, sum(peer in row["value"] for row in rows.values())]
        for modes, quantity in [(MODES[:1], "seconds"), (MODES[1:], "seconds"), (MODES, "compile")]:
            ratios = [ratio(row[mode], peer, quantity) for row in rows.values() for mode in modes]
            ratios = list(filter(None, ratios))
            line.append(f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})")
        lines.append(line)
    return table(["probjax's time over", "Cases", "Value", "Gradient", "Compiling"], lines)


def details(rows):
    peers = _peers(rows)
    header = ["", "probjax, µs", *(f"Over {peer}" for peer in peers), "Compiling over NumPyro"]
    return table(header, [[label, *cells(row, peers)] for label, row in rows.items()])


def report(rows):
    """The summary, then the commonest cases and all that take 1.3 times NumPyro's time."""

    def is_shown(label, row):
        is_slow = any((ratio(row[mode], "NumPyro") or 0) > 1.3 for mode in MODES)
        return is_slow or re.match(COMMON, label)

    shown = {label: row for label, row in rows.items() if is_shown(label, row)}
    return f"{summary(rows)}\n\n{details(shown)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern, such as '^Gamma, shared'")
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=list(LIBRARIES))
    args, rows = parser.parse_args(), {}
    for label, row in measure(args.peers, args.only):
        rows[label] = row
        print(label, *cells(row, _peers({label: row})), sep=" | ", file=sys.stderr)
    print(hardware(), details(rows), summary(rows), sep="\n\n")


if __name__ == "__main__":
    main()

"""Writes docs/catalogue.md from the code. Run `python -m scripts.catalogue` in the checkout."""

import inspect
from pathlib import Path

import jax

import probjax as pj
from probjax.distributions._kl.registry import _find_rule
from tests.distributions.examples import EXAMPLES

PAGE = Path(__file__).parents[1] / "docs" / "catalogue.md"
HEAD = """# Catalogue of distributions

`python -m scripts.catalogue` writes this page from the code. Every family has `sample`, `log_prob`
and `prob`. "Tails" stands for `cdf`, `log_cdf`, `sf`, `log_sf`, `icdf` and `isf`, and "grad" for
reparameterized samples. Supports and methods are those of one example: bounds follow the
parameters, and a combinator's methods follow its parts. [Distributions](distributions.md) has the
rules that all share.

| Family | What it is | Support of the example | Also has | KL to |
|---|---|---|---|---|
"""


def has(f, *args):
    try:
        jax.eval_shape(lambda: f(*args) is None)
    except NotImplementedError:
        return False
    return True


def row(name, d):
    cls = getattr(pj, name)
    parameters = [p for n, p in inspect.signature(cls).parameters.items() if n != "validate_args"]
    arguments = inspect.Signature([p.replace(default=p.empty) for p in parameters])
    summary = inspect.getdoc(cls).splitlines()[0].replace("``", "`").replace("|", r"\|")
    methods = [m for m in ("mean", "variance", "mode", "entropy") if has(getattr(d, m))]
    methods += ["tails"] * (not d.event_shape and has(d.cdf, 1.0)) + ["grad"] * d.has_grad
    others = [n for n in sorted(EXAMPLES) if has(_find_rule, cls, getattr(pj, n))]
    kl = "any" if len(others) == len(EXAMPLES) else ", ".join(others)
    cells = [f"`{name}{arguments}`", summary, str(d.support), ", ".join(methods), kl]
    return f"| {' | '.join(cells)} |\n"


def page():
    return HEAD + "".join(row(name, EXAMPLES[name]) for name in sorted(EXAMPLES))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

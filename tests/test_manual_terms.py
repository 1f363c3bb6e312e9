"""A reader who searches the manual for a method's usual name finds the page that explains it."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
TERMS = {
    "concepts.md": ["cold posterior", "ELBO"],
    "conformal.md": ["split conformal prediction", "APS", "RAPS", "Mondrian"],
    "flows.md": ["normalizing flow", "RealNVP", "MAF", "IAF", "neural spline flow"],
    "hierarchical.md": ["hierarchical", "eight schools", "posterior predictive", "non-centered"],
    "jobs.md": ["multi-GPU", "data parallelism", "FSDP", "checkpointing", "preemption"],
    "laplace.md": ["KFAC", "last-layer Laplace", "marginal likelihood", "Thompson sampling"],
    "modules.md": [
        "Bayesian neural network",
        "Bayes by Backprop",
        "mean-field variational inference",
        "local reparameterization trick",
        "pretrained",
    ],
    "moments.md": ["moment propagation"],
    "pretrained.md": ["Hugging Face", "fine-tuning", "transfer learning", "Laplace-LoRA"],
    "recurrence.md": ["BPTT"],
    "sequences.md": ["hidden Markov model", "Kalman filter", "Viterbi", "Gaussian process"],
    "training.md": ["posterior predictive", "mutual information", "BALD"],
    "uncertainty.md": [
        "heteroscedastic",
        "deep ensemble",
        "MC dropout",
        "KL annealing",
        "Laplace approximation",
        "expected calibration error",
        "out-of-distribution",
        "AUROC",
        "selective prediction",
    ],
    "variational.md": ["IWAE", "Gumbel-softmax", "straight-through estimator"],
}


def prose(page):
    """The page's text on one line, without code blocks or the targets of links."""
    text = re.sub(
        r"^```.*?^```|\]\([^)]*\)", "", (DOCS / page).read_text("utf-8"), flags=re.S | re.M
    )
    return " ".join(text.split())


@pytest.mark.parametrize(("page", "term"), [(p, t) for p, terms in TERMS.items() for t in terms])
def test_a_page_uses_the_usual_term(page, term):
    assert re.search(rf"\b{re.escape(term)}", prose(page), re.I)

"""What `saved/version-1-draws` holds: ensembles of MCMC draws, with every array for each member."""

import jax
import numpy as np

import probjax as pj
from tests.jobs.version_1 import X, classifier


def ensembles(shift):
    def of_draws(model):
        f = pj.log_posterior(model, (X, X[:, :2]), pj.Normal)
        return f.ensemble({n: np.stack([w, w / 2, -w]) for n, w in f.position.items()})

    block = classifier(shift)
    return {"whole": of_draws(block), "nested": of_draws(pj.nn.StochasticSequential(block))}


def behaviour(models):
    key = jax.random.key(0)
    predictions = {name: pj.predict(m, X, pj.Normal, key=key) for name, m in models.items()}
    return {name: [p.distribution.mean(), p.epistemic] for name, p in predictions.items()}

"""A tokenizer's output goes through everything, and what a mask hides changes nothing."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import probjax as pj

KEY, CLASSES = jax.random.key(0), pj.likelihoods.categorical
RNG = np.random.default_rng(0)
IDS, MASK = RNG.integers(7, size=(11, 4)), np.arange(4) < RNG.integers(1, 5, (11, 1))
Y = IDS[:, 0] % 2
X = {"input_ids": IDS, "attention_mask": MASK}
# As a tokenizer gives them: in a mapping that is no pytree, as lists, and with other padding.
ENCODED = collections.UserDict(
    input_ids=np.where(MASK, IDS, 0).tolist(), attention_mask=MASK.astype(np.int64)
)


class Transformer(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed, self.head = nnx.Embed(7, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, decode=False, rngs=rngs)

    def __call__(self, input_ids, *, attention_mask=None):
        h = self.embed(input_ids)
        h += self.attention(h, mask=attention_mask[:, None, None])
        pooled = (h * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdims=True)
        return self.head(pooled)


def probs(model, x, **options):
    return pj.predict(model, x, CLASSES, key=KEY, **options).distribution.probs


def test_a_dictionary_fills_the_arguments_that_it_names():
    model = Transformer()
    model.eval()
    expected = jax.jit(lambda: jax.nn.softmax(model(IDS, attention_mask=MASK)))()
    np.testing.assert_allclose(probs(model, ENCODED), expected, 1e-5)


def test_a_model_of_one_argument_gets_the_whole_dictionary():
    def f(scale, batch):
        return scale * jnp.where(batch["attention_mask"], batch["input_ids"], 0)

    drawn = pj.sample_outputs(f, ENCODED, key=KEY, num_samples=1, params=2.0)
    np.testing.assert_array_equal(drawn[0], 2 * IDS * MASK)
    (batch, _), _ = pj.data.Loader((ENCODED, Y), 6)
    np.testing.assert_array_equal(batch["attention_mask"], MASK[:6])
    with pytest.raises(ValueError, match=r"rows of x\['input_ids'\] must have one length"):
        probs(f, collections.UserDict(input_ids=[[1], [1, 2]]), params=2.0)


@pytest.mark.slow
def test_a_transformer_is_trained_given_a_posterior_and_exported():
    options = {"key": KEY, "epochs": 1, "progress": False}
    model = pj.fit(Transformer(), pj.elbo(CLASSES), (ENCODED, Y), **options).model
    posterior = pj.laplace_posterior(model, (ENCODED, Y), CLASSES, select="head")
    p = pj.predict(posterior, ENCODED, CLASSES)
    exported = pj.export_predictor(posterior, X, CLASSES).call(jax.tree.map(jnp.asarray, X))
    assert p.epistemic.min() > 0
    np.testing.assert_allclose(exported["epistemic"], p.epistemic, 1e-3)

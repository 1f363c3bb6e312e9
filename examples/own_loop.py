"""Trains a Bayesian neural network with batch normalization in a custom JAX training loop."""

import jax
import optax
from flax import nnx
from sklearn.datasets import make_moons

import probjax as pj

x, y = make_moons(1500, noise=0.2, random_state=0)
x = 10 * x + 50  # Far from standardised: prediction fails unless the statistics are carried.
(x, y), (x_test, y_test) = (x[:1000], y[:1000]), (x[1000:], y[1000:])

rngs = nnx.Rngs(0)
model = pj.nn.bayesianize(
    nnx.Sequential(
        nnx.BatchNorm(2, momentum=0.9, rngs=rngs),
        nnx.Linear(2, 32, rngs=rngs),
        nnx.relu,
        nnx.Linear(32, 2, rngs=rngs),
    ),
    init_scale=0.01,
)
optimizer = optax.adam(1e-2)
opt_state = optimizer.init(nnx.state(model, nnx.Param))


def loss_fn(model, batch, key):
    inputs, labels = batch
    logits, losses = model(inputs, key=key)
    nll = -pj.Categorical(logits=logits).log_prob(labels).mean()
    # The call updated the statistics of this copy of the model, so it is returned too.
    return nll + pj.total_loss(losses, dataset_size=len(x)), model


@jax.jit
def step(model, opt_state, batch, key):
    (loss, model), grads = jax.value_and_grad(loss_fn, has_aux=True)(model, batch, key)
    params = nnx.state(model, nnx.Param)  # Not the prior, and not the statistics.
    updates, opt_state = optimizer.update(nnx.state(grads, nnx.Param), opt_state, params)
    nnx.update(model, optax.apply_updates(params, updates))
    return model, opt_state, loss


key = jax.random.key(0)
loader = pj.data.Loader((x, y), 100, key=jax.random.key(1))
for epoch in range(1, 31):
    for batch in loader:
        key, step_key = jax.random.split(key)
        model, opt_state, loss = step(model, opt_state, batch, step_key)
    if epoch % 10 == 0:
        print(f"epoch {epoch}: loss {loss:.3f}")

model.eval()  # Writes no state, so it can be mapped over keys.
logits = jax.vmap(lambda key: model(x_test, key=key)[0])(jax.random.split(key, 32))
predictive = pj.Categorical(probs=jax.nn.softmax(logits).mean(0))
print(f"accuracy {pj.metrics.accuracy(predictive, y_test):.4f}")

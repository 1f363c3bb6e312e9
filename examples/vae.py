"""Trains a variational autoencoder (VAE) on binarized Fashion-MNIST, with the ELBO and IWAE."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import probjax as pj

BATCH_SIZE = 200


class VAE(nnx.Module):
    def __init__(self, mean_image, width, latents, rngs):
        def hidden(inputs):
            first, second = (
                nnx.Linear(inputs, width, rngs=rngs),
                nnx.Linear(width, width, rngs=rngs),
            )
            return nnx.Sequential(first, nnx.silu, second, nnx.silu)

        self.mean_image = nnx.Variable(jnp.clip(mean_image, 1e-3, 1 - 1e-3))
        self.encoder, self.decoder = hidden(mean_image.size), hidden(latents)
        self.latent = pj.nn.GaussianLatent(width, latents, rngs=rngs)
        self.head = nnx.Linear(width, mean_image.size, rngs=rngs)
        self.head.bias[...] = pj.special.probs_to_logits(self.mean_image[...])

    def decode(self, z):
        return self.head(self.decoder(z))

    def __call__(self, x, *, key):
        z, losses = self.latent(self.encoder(x - self.mean_image[...]), key=key)
        return self.decode(z), losses


def binarise(images, key):
    """Turns each pixel on with its intensity as the probability."""
    return jax.random.bernoulli(key, images).astype(images.dtype)


def train(model, images, epochs):
    """Mostly on the ELBO, and at the end on the tighter but costlier IWAE bound."""
    last = -(-epochs // 5)
    steps = (epochs - last) * len(images) // BATCH_SIZE
    # KL annealing counters posterior collapse: it keeps more of the latents in use.
    kl_weight = optax.linear_schedule(0.2, 1.0, steps // 2 + 1)
    elbo = pj.vae_elbo(pj.likelihoods.bernoulli, kl_weight=kl_weight)
    weighted = pj.importance_weighted(pj.likelihoods.bernoulli, num_samples=5)
    model = stage(model, elbo, images, epochs - last, rates=(3e-3, 1e-3), key=jax.random.key(0))
    return stage(model, weighted, images, last, rates=(1e-3, 0.0), key=jax.random.key(1))


def stage(model, bound, images, epochs, *, rates, key):
    def objective(model, batch, *, key, context):
        pixel_key, key = jax.random.split(key)
        return bound(model, binarise(batch, pixel_key), key=key, context=context)

    steps = epochs * len(images) // BATCH_SIZE + 1
    rate = optax.warmup_cosine_decay_schedule(0.0, rates[0], steps // 50, steps, rates[1])
    optimizer = optax.adamw(rate, b2=0.99, weight_decay=0.02)
    return pj.fit(
        model, objective, images, key=key, optimizer=optimizer, epochs=epochs, batch_size=BATCH_SIZE
    ).model


def save_picture(path, model, images, count=12):
    z = model.latent.prior().sample(jax.random.key(4), 2 * count)
    panels = {
        "Binarised test images": images[:count],
        "Reconstructions": nnx.sigmoid(model(images[:count], key=jax.random.key(5))[0]),
        "Samples from the prior, as pixel probabilities": nnx.sigmoid(model.decode(z)),
    }
    _, axes = plt.subplots(3, figsize=(8, 3.7), height_ratios=[1, 1, 2], layout="constrained")
    for ax, (title, pixels) in zip(axes, panels.items(), strict=True):
        grid = np.reshape(pixels, (-1, count, 28, 28)).swapaxes(1, 2).reshape(-1, count * 28)
        ax.imshow(grid, cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
        ax.set_title(title, fontsize=10)
        ax.axis("off")
    plt.savefig(path, dpi=90)
    plt.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="a folder that has Fashion-MNIST, or to download it to")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--samples", type=int, default=1000, help="for each test image")
    parser.add_argument("--output", default="vae.png", help="where to save the picture")
    args = parser.parse_args()

    (x, _), (x_test, _) = pj.data.fashion_mnist(args.root)
    x, x_test = x.reshape(len(x), -1), x_test.reshape(len(x_test), -1)
    x_test = binarise(x_test, jax.random.key(2))  # Once; the training images anew in every epoch.

    model = train(VAE(x.mean(0), width=300, latents=40, rngs=nnx.Rngs(0)), x, args.epochs)
    for name, samples in {"ELBO": 1, "log-likelihood": args.samples}.items():
        scores = pj.log_likelihood(
            model, x_test, pj.likelihoods.bernoulli, key=jax.random.key(3), num_samples=samples
        )
        print(f"test {name:15} {scores.mean():.2f} ± {scores.std() / len(scores) ** 0.5:.2f}")
    save_picture(args.output, model, x_test)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()

"""Trains a Bayesian neural network classifier, and plots its most and least certain images."""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import probjax as pj

CLOTHES = [
    "T-shirt",
    "trousers",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]


class MLP(nnx.Module):
    def __init__(self, inputs, width, rngs):
        self.first = nnx.Linear(inputs, width, rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.first(images.reshape(len(images), -1)))
        return self.head(nnx.relu(self.second(x)))


def digits():
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, random_state=0, stratify=y)
    return (x, y), (x_test, y_test)


def save_picture(path, images, labels, prediction, names, count=8):
    d = prediction.distribution
    order = np.argsort(d.entropy())
    figure = plt.figure(figsize=(1.3 * count, 4.3), layout="constrained")
    rows = {"Most certain": order[:count], "Least certain": order[: -count - 1 : -1]}
    for panel, (title, chosen) in zip(figure.subfigures(2), rows.items(), strict=True):
        panel.suptitle(title, fontweight="bold")
        for ax, i in zip(panel.subplots(1, count), chosen, strict=True):
            guess = int(d[i].mode())
            ax.imshow(images[i, ..., 0], cmap="gray_r")
            ax.set_title(
                f"{names[guess]}: {d[i].prob(guess):.0%}",
                color="black" if guess == labels[i] else "firebrick",
                fontsize=10,
            )
            ax.set(xticks=[], yticks=[], xlabel=f"is {names[labels[i]]}")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["digits", "fashion-mnist"], default="digits")
    parser.add_argument("--root", help="a folder that has Fashion-MNIST, or to download it to")
    parser.add_argument("--epochs", type=int, help="default: 100 for digits, else 10")
    parser.add_argument("--output", default="classify.png", help="where to save the picture")
    args = parser.parse_args()

    if args.data == "digits":
        (x, y), (x_test, y_test) = digits()
        names, width, epochs, batch_size = range(10), 64, 100, 64
    else:
        (x, y), (x_test, y_test) = pj.data.fashion_mnist(args.root)
        names, width, epochs, batch_size = CLOTHES, 256, 10, 256

    model = pj.nn.bayesianize(MLP(x[0].size, width, nnx.Rngs(0)), init_scale=0.01)
    result = pj.fit(
        model,
        pj.elbo(pj.likelihoods.categorical),
        (x, y),
        key=jax.random.key(1),
        optimizer=optax.adam(1e-3),
        epochs=epochs if args.epochs is None else args.epochs,
        batch_size=batch_size,
    )
    p = pj.predict(result.model, x_test, pj.likelihoods.categorical, key=jax.random.key(2))

    print(f"accuracy           {pj.metrics.accuracy(p.distribution, y_test):.4f}")
    print(f"NLL                {pj.metrics.nll(p.distribution, y_test):.4f}")
    print(f"calibration error  {pj.metrics.calibration_error(p.distribution, y_test):.4f}")
    save_picture(args.output, x_test, y_test, p, names)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()

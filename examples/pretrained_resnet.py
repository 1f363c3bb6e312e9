"""Trains a new head on a frozen ResNet-18, then fits a last-layer Laplace posterior.

It learns six classes of Fashion-MNIST, and should be uncertain of the other four.
"""

import argparse

import jax
import numpy as np
import optax
import resnet
from flax import nnx

import probjax as pj

KNOWN = 6  # T-shirts, trousers, pullovers, dresses, coats and sandals.
LEFT_OUT = {"shirt": 6, "sneaker": 7, "bag": 8, "boot": 9}


class Classifier(nnx.Module):
    def __init__(self, backbone, classes, rngs):
        self.backbone = backbone
        self.head = nnx.Linear(backbone.features, classes, rngs=rngs)

    def __call__(self, images):
        images = jax.image.resize(images, (len(images), 64, 64, 3), "linear")
        return self.head(self.backbone(images))


def report(name, p, y):
    """Scores on the known classes, and how well each uncertainty tells the others from them."""
    known = np.flatnonzero(y < KNOWN)
    d, labels = p.distribution[known], y[known]
    print(
        f"{name}: accuracy {pj.metrics.accuracy(d, labels):.3f}, "
        f"NLL {pj.metrics.nll(d, labels):.3f}, ECE {pj.metrics.calibration_error(d, labels):.3f}"
    )
    groups = {"all": y >= KNOWN} | {group: y == label for group, label in LEFT_OUT.items()}
    for kind, scores in ("entropy", p.distribution.entropy()), ("epistemic", p.epistemic):
        if (scores := np.asarray(scores)).any():  # One network has no epistemic uncertainty.
            areas = [
                f"{g} {pj.metrics.auroc(scores[known], scores[i]):.3f}" for g, i in groups.items()
            ]
            print(f"  AUROC by {kind}: {', '.join(areas)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="on the Hub, or a folder")
    parser.add_argument("--root", help="a folder that has Fashion-MNIST, or to download it to")
    parser.add_argument("--images", type=int, default=2048, help="for training, and for testing")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--validate", action="store_true", help="choose the prior on held-out rows")
    args = parser.parse_args()

    try:
        backbone = resnet.load(args.model)
        (x, y), (x_test, y_test) = pj.data.fashion_mnist(args.root)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    x, y = x[y < KNOWN], y[y < KNOWN]
    train = x[: args.images], y[: args.images]
    validation = (x[args.images :][:512], y[args.images :][:512]) if args.validate else None
    x_test, y_test = x_test[: args.images], y_test[: args.images]

    likelihood = pj.likelihoods.categorical
    model = pj.fit(
        Classifier(backbone, KNOWN, nnx.Rngs(0)),
        pj.elbo(likelihood),
        train,
        trainable="head",
        key=jax.random.key(0),
        optimizer=optax.adam(3e-3),
        epochs=args.epochs,
        batch_size=32,
    ).model
    report("network", pj.predict(model, x_test, likelihood), y_test)

    posterior = pj.laplace_posterior(
        model, train, likelihood, select="head", validation_data=validation
    )
    report("Laplace", pj.predict(posterior, x_test, likelihood), y_test)


if __name__ == "__main__":
    main()

"""Fine-tunes MiniLM with LoRA, then fits a Laplace posterior over the adapters and the head.

The texts are quotations by topic, from `apt install fortunes fortunes-de`, or your own.
"""

import argparse
import re
from pathlib import Path

import bert
import jax
import numpy as np
from flax import nnx

import probjax as pj

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["computers", "science", "politics", "art"]
UNFAMILIAR = ["sports", "startrek", "de/sprichworte"]  # A topic, dialogue and German proverbs.


class Classifier(nnx.Module):
    def __init__(self, encoder, classes, rngs):
        width = encoder.features
        for block in encoder.blocks:
            block.query = nnx.LoRA(width, 8, width, base_module=block.query, rngs=rngs)
            block.value = nnx.LoRA(width, 8, width, base_module=block.value, rngs=rngs)
        self.encoder = encoder
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, inputs):
        return self.head(self.encoder(inputs))


def read(path, most):
    """Up to `most` of a file's texts: those between lines of `%`, or else one for each line."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Run `apt install fortunes fortunes-de`, or give --folder, "
            "--topics and --unfamiliar"
        )
    content = path.read_text("utf-8", "replace")
    parts = re.split(r"^%$", content, flags=re.M) if "\n%\n" in content else content.splitlines()
    texts = sorted({" ".join(part.split()) for part in parts} - {""})
    return np.random.default_rng(0).permutation(np.array(texts, object))[:most]


def splits(paths, most):
    """Training, validation and test rows. Texts that have several topics are left out."""
    topics = [read(path, most) for path in paths]
    texts, y = np.concatenate(topics), np.repeat(range(len(topics)), [len(t) for t in topics])
    _, rows, counts = np.unique(texts, return_index=True, return_counts=True)
    rows = np.random.default_rng(0).permutation(rows[counts == 1])
    parts = np.split(rows, [int(0.6 * len(rows)), int(0.75 * len(rows))])
    return [(texts[part], y[part]) for part in parts]


def report(name, p, y, sources):
    """Scores on the test rows, and how well each uncertainty tells the other texts from them."""
    test = np.flatnonzero(sources == "")
    d = p.distribution[test]
    print(
        f"{name}: accuracy {pj.metrics.accuracy(d, y):.3f}, "
        f"NLL {pj.metrics.nll(d, y):.3f}, ECE {pj.metrics.calibration_error(d, y):.3f}"
    )
    groups = {str(source): sources == source for source in np.unique(sources) if source}
    for kind, scores in ("entropy", p.distribution.entropy()), ("epistemic", p.epistemic):
        if (scores := np.asarray(scores)).any():  # One network has no epistemic uncertainty.
            areas = [
                f"{g} {pj.metrics.auroc(scores[test], scores[i]):.3f}" for g, i in groups.items()
            ]
            print(f"  AUROC by {kind}: {', '.join(areas)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM, help="on the Hub, or a folder")
    parser.add_argument("--folder", type=Path, default="/usr/share/games/fortunes")
    parser.add_argument("--topics", nargs="+", default=TOPICS, help="a file for each class")
    parser.add_argument("--unfamiliar", nargs="+", default=UNFAMILIAR, help="files of other text")
    parser.add_argument("--texts", type=int, default=500, help="the most to take for each class")
    parser.add_argument("--tokens", type=int, default=32, help="the most to take from each text")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="choose the prior on held-out rows")
    args = parser.parse_args()

    try:
        parts = splits([args.folder / name for name in args.topics], args.texts)
        others = [read(args.folder / name, args.texts // 4) for name in args.unfamiliar]
        encoder, tokenize = bert.load(args.model), bert.tokenizer(args.model, args.tokens)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    train, validation = ((tokenize(texts), y) for texts, y in parts[:2])
    test_texts, y_test = parts[2]
    x_test = tokenize(np.concatenate([test_texts, *others]))
    sources = np.repeat(["", *args.unfamiliar], [len(y_test), *map(len, others)])

    likelihood, tuned = pj.likelihoods.categorical, [nnx.LoRAParam, "head"]
    model = pj.fit(
        Classifier(encoder, len(args.topics), nnx.Rngs(0)),
        pj.elbo(likelihood),
        train,
        trainable=tuned,
        key=jax.random.key(0),
        epochs=args.epochs,
        batch_size=32,
        validation_data=validation,
        patience=1,
    ).model
    report("network", pj.predict(model, x_test, likelihood), y_test, sources)

    held_out = validation if args.validate else None
    posterior = pj.laplace_posterior(
        model, train, likelihood, select=tuned, validation_data=held_out
    )
    report("Laplace", pj.predict(posterior, x_test, likelihood), y_test, sources)


if __name__ == "__main__":
    main()

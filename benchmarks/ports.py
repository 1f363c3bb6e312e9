"""The NNX ports in `examples/` beside their publishers' own code, on the published weights.

It downloads both models, and fails if an output differs by more than 1e-4 of the largest.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import print_table, run_case
from flax import nnx

import probjax as pj

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import bert
import resnet

RESNET, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 24
TEXTS = [
    "Yes.",
    "Übung macht den Meister, n'est-ce pas? 42 × 3",  # noqa: RUF001
    "A sentence that goes on, and on, for so long that the tokenizer must cut off its end. " * 2,
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one with timm and transformers")
    args = parser.parse_args()

    # Twelve pictures as the colors of four, whose sides do not halve evenly.
    clothes = pj.data.fashion_mnist()[1][0][:12].reshape(4, 3, 28, 28).transpose(0, 2, 3, 1)
    images = clothes.repeat(8, 1).repeat(5, 2)[:, :, 1:]
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "images.npy"), images)
        script = Path(__file__).with_name("ports_torch.py")
        theirs = run_case(script, RESNET, path, MINILM, TOKENS, *TEXTS, python=args.python)

    run, inputs = nnx.jit(lambda model, x: model(x)), bert.tokenizer(MINILM, TOKENS)(TEXTS)
    ours = inputs | {
        RESNET: run(resnet.load(RESNET), images),
        MINILM: run(bert.load(MINILM), inputs),
    }
    errors = {n: np.abs(np.subtract(x, theirs[n])).max() / np.abs(x).max() for n, x in ours.items()}
    print_table(["Output", "Relative difference"], [(n, f"{e:.1e}") for n, e in errors.items()])
    sys.exit(not all(error < 1e-4 for error in errors.values()))


if __name__ == "__main__":
    main()

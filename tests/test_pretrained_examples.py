"""The examples on pretrained models, with tiny random checkpoints in the published layouts."""

import importlib
import json
import re
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import tokenizers
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from scipy import special

import probjax as pj

WORDS = ["[PAD]", "[UNK]", *"abcdefghi"]
BERT = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 9,
    "type_vocab_size": 2,
    "vocab_size": len(WORDS),
}


@pytest.fixture(autouse=True)
def _examples_and_no_hub(monkeypatch):
    def offline(name, filename):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)


class Checkpoint(dict):
    """PyTorch's layers in NumPy. Each draws its arrays on first use, under PyTorch's names."""

    def array(self, name, *shape, scale=0.2, positive=False):
        x = scale * np.random.default_rng(len(self)).normal(size=shape)
        return self.setdefault(name, np.float32(np.exp(x) if positive else x))

    def linear(self, name, x, width):
        weight = self.array(f"{name}.weight", width, x.shape[-1], scale=x.shape[-1] ** -0.5)
        return x @ weight.T + self.array(f"{name}.bias", width)

    def affine(self, name, x):
        weight = self.array(f"{name}.weight", x.shape[-1], positive=True)
        return x * weight + self.array(f"{name}.bias", x.shape[-1])

    def layer_norm(self, name, x):
        return self.affine(name, (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True))

    def batch_norm(self, name, x):
        mean = self.array(f"{name}.running_mean", x.shape[-1])
        variance = self.array(f"{name}.running_var", x.shape[-1], positive=True)
        return self.affine(name, (x - mean) / np.sqrt(variance + 1e-5))

    def conv(self, name, x, width, size, stride):
        shape = x.shape[-1], size, size
        weight = self.array(f"{name}.weight", width, *shape, scale=np.prod(shape) ** -0.5)
        return np.tensordot(windows(x, size, stride), weight, [(3, 4, 5), (1, 2, 3)])

    def save(self, folder, config):
        save_file(self, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))


def windows(x, size, stride):
    x = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]


def write_resnet(folder, images):
    """Saves a checkpoint, and returns its output."""
    c, x = Checkpoint(), (images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = windows(c.batch_norm("bn1", c.conv("conv1", x, 4, 7, 2)).clip(0), 3, 2).max((4, 5))
    for stage, block in np.ndindex(4, 2):
        name, width, stride = f"layer{stage + 1}.{block}", 4 << stage, 1 + (stage > 0 == block)
        y = c.batch_norm(f"{name}.bn1", c.conv(f"{name}.conv1", x, width, 3, stride)).clip(0)
        y = c.batch_norm(f"{name}.bn2", c.conv(f"{name}.conv2", y, width, 3, 1))
        if stride == 2:
            x = c.batch_norm(f"{name}.downsample.1", c.conv(f"{name}.downsample.0", x, width, 1, 2))
        x = (x + y).clip(0)
    c.save(folder, {"architecture": "resnet18", "num_features": 32})
    return x.mean((1, 2))


def write_bert(folder, ids):
    """Saves a checkpoint and a tokenizer, and returns the output for one text with no padding."""
    c, name = Checkpoint(), "encoder.layer.0"
    x = c.array("embeddings.word_embeddings.weight", len(WORDS), 16, scale=1)[ids]
    x = x + c.array("embeddings.position_embeddings.weight", 9, 16)[: len(ids)]
    x = x + c.array("embeddings.token_type_embeddings.weight", 2, 16)[0]
    x = c.layer_norm("embeddings.LayerNorm", x)
    q, k, v = (
        np.split(c.linear(f"{name}.attention.self.{part}", x, 16), 2, 1)
        for part in ("query", "key", "value")
    )
    y = np.hstack([special.softmax(q[i] @ k[i].T / 8**0.5, 1) @ v[i] for i in range(2)])
    y = c.linear(f"{name}.attention.output.dense", y, 16)
    x = c.layer_norm(f"{name}.attention.output.LayerNorm", x + y)
    y = c.linear(f"{name}.intermediate.dense", x, 12)
    y = c.linear(f"{name}.output.dense", y * special.ndtr(y), 16)
    x = c.layer_norm(f"{name}.output.LayerNorm", x + y)
    c.save(folder, BERT)
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(folder / "tokenizer.json")
    return x.mean(0)


def call(model, x):
    return jax.jit(lambda model, x: model(x))(model, x)


def run(script, monkeypatch, *options):
    monkeypatch.setattr(sys, "argv", [script, *map(str, options)])
    importlib.import_module(script).main()


def test_resnet_computes_what_its_checkpoint_does(tmp_path):
    images = np.random.default_rng(0).random((2, 40, 35, 3))
    expected = write_resnet(tmp_path, images)
    model = importlib.import_module("resnet").load(tmp_path)
    assert_allclose(call(model, images), expected, rtol=1e-4, atol=1e-4)


def test_bert_computes_what_its_checkpoint_does_whatever_the_padding(tmp_path):
    expected = [write_bert(tmp_path, ids) for ids in ([2, 1], [5, 4, 3, 2, 2])]
    bert = importlib.import_module("bert")
    inputs = bert.tokenizer(tmp_path, 5)(["a z", "d c b a a h i"])
    assert_allclose(call(bert.load(tmp_path), inputs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "must be a BERT model"),
        ({"num_hidden_layers": 2}, r"must hold encoder\.layer\.1\."),
        ({"intermediate_size": 13}, r"must give the shape \(13, 16\), got \(12, 16\)"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(change, message, tmp_path):
    write_bert(tmp_path, [2])
    (tmp_path / "config.json").write_text(json.dumps(BERT | change))
    with pytest.raises(ValueError, match=message):
        importlib.import_module("bert").load(tmp_path)


@pytest.mark.parametrize("script", ["pretrained_resnet", "pretrained_lora"])
def test_missing_weights_end_the_script_with_the_cause(script, tmp_path, monkeypatch):
    options = write_texts(tmp_path) if script == "pretrained_lora" else []
    with pytest.raises(SystemExit, match=r"downloading it .* failed .* give its path"):
        run(script, monkeypatch, *options)
    with pytest.raises(SystemExit, match=r"must hold config\.json"):
        run(script, monkeypatch, *options, "--model", tmp_path)


def test_missing_texts_end_the_script_with_the_cause(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"no file .*computers\. Run `apt install"):
        run("pretrained_lora", monkeypatch, "--folder", tmp_path)


def write_texts(folder):
    """Three files with words of their own, in both formats. Returns the options that name them."""
    rng = np.random.default_rng(0)
    for words, separator in ("abc", "\n%\n"), ("def", "\n"), ("ghi", "\n"):
        texts = (" ".join(rng.choice(list(words), rng.integers(4, 9))) for _ in range(200))
        (folder / words).write_text(separator.join(texts))
    return "--folder", folder, "--topics", "abc", "def", "--unfamiliar", "ghi", "--tokens", 6


def scores(output):
    """The accuracy before and after the Laplace approximation, and its first epistemic AUROC."""
    return map(float, re.findall(r"(?:accuracy|epistemic: \w+) ([\d.]+)", output))


@pytest.mark.slow
def test_lora_learns_the_topics_and_doubts_other_words(tmp_path, monkeypatch, capsys):
    write_bert(tmp_path, [2])
    options = *write_texts(tmp_path), "--model", tmp_path, "--epochs", 20
    run("pretrained_lora", monkeypatch, *options)
    before, after, auroc = scores(capsys.readouterr().out)
    assert min(before, after, auroc) > 0.9


@pytest.mark.slow
def test_a_head_learns_the_classes_and_doubts_the_others(tmp_path, monkeypatch, capsys):
    """The known classes are shades of gray, and the others are stripes."""
    write_resnet(tmp_path, np.zeros((1, 8, 8, 3)))
    y = np.arange(320, dtype=np.int32) % 10
    x = np.where(y[:, None] < 6, y[:, None] / 5, np.arange(16) % 2).reshape(-1, 4, 4, 1)
    monkeypatch.setattr(pj.data, "fashion_mnist", lambda root: ((np.float32(x), y),) * 2)
    run("pretrained_resnet", monkeypatch, "--model", tmp_path, "--images", 160, "--epochs", 50)
    before, after, auroc = scores(capsys.readouterr().out)
    assert min(before, after, auroc) > 0.8

"""The BERT encoder (Devlin and others 2019) in NNX, with no dropout, for MiniLM's weights."""

import json
from pathlib import Path

import hub
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx

CHECKPOINT_NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "blocks": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "output_norm": "output.LayerNorm",
}


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.query = nnx.Linear(width, width, rngs=rngs)
        self.key = nnx.Linear(width, width, rngs=rngs)
        self.value = nnx.Linear(width, width, rngs=rngs)
        self.mix = nnx.Linear(width, width, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(width, epsilon=config["layer_norm_eps"], rngs=rngs)
        self.up = nnx.Linear(width, inner, rngs=rngs)
        self.down = nnx.Linear(inner, width, rngs=rngs)
        self.output_norm = nnx.LayerNorm(width, epsilon=config["layer_norm_eps"], rngs=rngs)

    def __call__(self, x, mask):
        shape = *x.shape[:2], self.heads, x.shape[2] // self.heads
        q, k, v = (layer(x).reshape(shape) for layer in (self.query, self.key, self.value))
        attended = nnx.dot_product_attention(q, k, v, mask=mask[:, None, None, :])
        x = self.attention_norm(x + self.mix(attended.reshape(x.shape)))
        return self.output_norm(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    """From tokenized texts to `features` numbers for each: the mean over its tokens."""

    def __init__(self, config, rngs):
        self.features = width = config["hidden_size"]
        self.words = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.positions = nnx.Embed(config["max_position_embeddings"], width, rngs=rngs)
        self.segments = nnx.Embed(config["type_vocab_size"], width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, epsilon=config["layer_norm_eps"], rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs) for _ in range(config["num_hidden_layers"]))

    def __call__(self, inputs):
        ids, mask = inputs["input_ids"], inputs["attention_mask"].astype(bool)
        places = self.positions.embedding[: ids.shape[1]] + self.segments.embedding[0]
        x = self.norm(self.words(ids) + places)
        for block in self.blocks:
            x = block(x, mask)
        return jnp.mean(x, 1, where=mask[..., None])


def checkpoint_name(name):
    return ".".join(CHECKPOINT_NAMES.get(part, part) for part in name.split("."))


def load(source):
    """The encoder, from a folder or a name on the Hub."""
    config = json.loads(Path(hub.find(source, "config.json")).read_text("utf-8"))
    if (kind := (config.get("model_type"), config.get("hidden_act"))) != ("bert", "gelu"):
        raise ValueError(f"{source} must be a BERT model with GELU activations, got {kind}")
    return hub.load(lambda: Bert(config, nnx.Rngs(0)), source, checkpoint_name)


def tokenizer(source, length):
    """A function from texts to the encoder's inputs, each cut or padded to `length` tokens."""
    compiled = tokenizers.Tokenizer.from_file(hub.find(source, "tokenizer.json")).compile()
    padding, truncation = tokenizers.Padding(length=length), tokenizers.Truncation(length)

    def tokenize(texts):
        encodings = compiled.encode_batch(list(texts), padding=padding, truncation=truncation)
        return {
            "input_ids": np.array([e.ids for e in encodings]),
            "attention_mask": np.array([e.attention_mask for e in encodings]),
        }

    return tokenize

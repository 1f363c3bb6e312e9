"""Loads a PyTorch checkpoint from the Hugging Face Hub, or from a folder, into an NNX module."""

from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import safetensors
from flax import nnx

TORCH_NAMES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def find(source, filename):
    """The path of one of a model's files. `source` is a folder, or a name on the Hub."""
    if Path(source).is_dir():
        if not (path := Path(source, filename)).is_file():
            raise FileNotFoundError(f"The folder {source} must hold {filename}, but does not")
        return str(path)
    try:
        return huggingface_hub.hf_hub_download(str(source), filename)
    except Exception as error:  # The Hub's client has many kinds, with no common base.
        raise FileNotFoundError(
            f"Cannot get {filename}: {source} is not a folder, and downloading it from the "
            f"Hugging Face Hub failed ({type(error).__name__}). Check the name and the network, "
            "or copy the model's files into a folder and give its path"
        ) from error


def load(build, source, rename=lambda name: name):
    """The module that `build()` makes, with the checkpoint's arrays in place of random ones.

    `rename` turns a layer's name, such as "blocks.0.query", into its name in the checkpoint.
    """
    model, path = nnx.eval_shape(build), find(source, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as checkpoint:
        names = checkpoint.keys()
        for (*layer, kind), variable in nnx.to_flat_state(nnx.variables(model)):
            name = f"{rename('.'.join(map(str, layer)))}.{TORCH_NAMES[kind]}"
            if name not in names:
                raise ValueError(f"{path} must hold {name}, but does not. Is it another model?")
            array = checkpoint.get_tensor(name)
            if kind == "kernel":  # From (outputs, inputs, ...) to (..., inputs, outputs).
                array = array.transpose(*range(2, array.ndim), 1, 0)
            if array.shape != variable.shape:
                raise ValueError(f"{name} must give the shape {variable.shape}, got {array.shape}")
            variable.set_value(jnp.asarray(array))
    model.eval()
    return model

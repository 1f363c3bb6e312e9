"""ResNet-18 (He and others 2016) in NNX, for the weights of timm's `resnet18`."""

import json
from pathlib import Path

import hub
import jax.numpy as jnp
from flax import nnx

MEAN, STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Of ImageNet's colors.


def conv(inputs, outputs, size, stride, rngs):
    # With a stride, "SAME" would pad one side more than the other, which PyTorch does not.
    options = {"padding": size // 2, "use_bias": False, "rngs": rngs}
    return nnx.Conv(inputs, outputs, (size, size), stride, **options)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.conv1 = conv(inputs, outputs, 3, stride, rngs)
        self.bn1 = nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2 = conv(outputs, outputs, 3, 1, rngs)
        self.bn2 = nnx.BatchNorm(outputs, rngs=rngs)
        shortcut = []
        if stride > 1:
            shortcut = [conv(inputs, outputs, 1, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)]
        self.downsample = nnx.List(shortcut)

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet(nnx.Module):
    """From images in [0, 1], shaped `(rows, height, width, 3)`, to `features` numbers for each."""

    def __init__(self, features, rngs):
        def stage(inputs, outputs, stride):
            first = Block(inputs, outputs, stride, rngs)
            return nnx.List([first, Block(outputs, outputs, 1, rngs)])

        self.features, width = features, features // 8
        self.conv1 = conv(3, width, 7, 2, rngs)
        self.bn1 = nnx.BatchNorm(width, rngs=rngs)
        self.layer1 = stage(width, width, 1)
        self.layer2 = stage(width, 2 * width, 2)
        self.layer3 = stage(2 * width, 4 * width, 2)
        self.layer4 = stage(4 * width, features, 2)

    def __call__(self, images):
        x = (images - jnp.array(MEAN)) / jnp.array(STDDEV)
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return x.mean((1, 2))


def load(source):
    """The network without its ImageNet head, from a folder or a name on the Hub."""
    config = json.loads(Path(hub.find(source, "config.json")).read_text("utf-8"))
    if (architecture := config.get("architecture")) != "resnet18":
        raise ValueError(f"The architecture of {source} must be resnet18, got {architecture}")
    return hub.load(lambda: ResNet(config["num_features"], nnx.Rngs(0)), source)

"""Batching, IDX files and data sets."""

from probjax.data._convert import Locate
from probjax.data._gather import windows
from probjax.data._idx import read_idx
from probjax.data._loader import Loader
from probjax.data._mnist import fashion_mnist, mnist
from probjax.data._rows import count_rows
from probjax.data._sources.arrays import Arrays, NoData, Source, as_source
from probjax.data._sources.blocks import Block, as_arrays, pad_rows
from probjax.data._sources.digest import Digest
from probjax.data._sources.pairs import pairs, split_batch
from probjax.data._sources.position import Position
from probjax.data._sources.stream import Stream
from probjax.data._transforms import compose, on_first, resize, scale

__all__ = [
    "Loader",
    "compose",
    "fashion_mnist",
    "mnist",
    "on_first",
    "read_idx",
    "resize",
    "scale",
]

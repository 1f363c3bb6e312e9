import gzip
import struct
import urllib.request
from urllib.parse import urlsplit

import numpy as np
import pytest

from probjax.data import _locate
from probjax.data._catalog import FILES


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keeps every test from the network, the user's cache and the data sets on this computer."""
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    for variable in ("PROBJAX_DATA", "XDG_CACHE_HOME", "KERAS_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(_locate, "_DEBIAN", tmp_path / "debian")
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def open_local(url, **options):
        if urlsplit(url).hostname not in ("127.0.0.1", None):
            pytest.fail(f"a test tried to open {url}")
        return without_proxy.open(url, **options)

    monkeypatch.setattr(urllib.request, "urlopen", open_local)


@pytest.fixture
def encode_idx():
    def encode(array, code=0x08):
        header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
        return header + array.astype(array.dtype.newbyteorder(">")).tobytes()

    return encode


@pytest.fixture
def arrays():
    """Training images and labels, then test images and labels."""
    pixels = np.random.default_rng(0).integers(256, size=(23, 28, 28), dtype=np.uint8)
    labels = np.arange(23, dtype=np.uint8) % 10
    return [pixels[:12], labels[:12], pixels[12:], labels[12:]]


@pytest.fixture
def write_files(encode_idx):
    def write(folder, arrays, *, spell=lambda name: f"{name}.gz", pack=gzip.compress):
        paths = [folder / spell(name) for name in FILES]
        for path, array in zip(paths, arrays, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(encode_idx(array)))
        return paths

    return write

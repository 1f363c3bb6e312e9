"""The IDX format: two zero bytes, a type code, the rank, then big-endian sizes and values."""

import gzip
import hashlib
import math
import os
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_MAX_RATIO = 1032  # Deflate spends at least 2 bits on a run of at most 258 bytes.
_CHUNK = 1 << 20


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads a file in the IDX format, which MNIST uses.

    Args:
        path: The file, gzipped or not.

    Returns:
        Its array, with the shape and type that its header gives.

    Raises:
        ValueError: The file is damaged or is not an IDX file.
    """
    path = Path(path).expanduser()
    try:
        return parse_idx(path)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a valid IDX file: {error}. Delete it and download or copy it again."
        ) from None


def parse_idx(path: Path) -> np.ndarray:
    """`read_idx`, with errors that give only the reason, for the caller to add a remedy."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if not file.peek().startswith(_GZIP_MAGIC):
            return _parse(file, capacity=size)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse(unpacked, capacity=size * _GZIP_MAX_RATIO)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"its gzip stream is truncated or corrupt ({error})") from None


def idx_sha256(array: np.ndarray) -> str:
    """The SHA-256 of the uncompressed IDX file that would hold these bytes."""
    digest = hashlib.sha256(
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    )
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _parse(file: BufferedIOBase, capacity: int) -> np.ndarray:
    magic = _read(file, 4, "magic number")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] == 0:
        raise ValueError(
            f"its magic number must be 00 00, a type code and a rank, got {magic.hex(' ')}"
        )
    dtype, rank = np.dtype(_DTYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{rank}I", _read(file, 4 * rank, "header"))
    size = math.prod(shape) * dtype.itemsize
    if size > capacity:
        raise ValueError(
            f"its header claims shape {shape}, or {size:,} bytes, which is more than the file "
            "holds, so it is truncated or corrupt"
        )
    values = _read(file, size, f"array of shape {shape}")
    if file.read(1):  # Reaching the end also makes gzip verify its CRC.
        raise ValueError(f"it holds more than the shape {shape} that its header claims")
    return np.frombuffer(values, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read(file: BufferedIOBase, size: int, what: str) -> bytearray:
    # In pieces, so that memory follows what the file holds and not what it claims.
    content = bytearray()
    while len(content) < size:
        piece = file.read(min(_CHUNK, size - len(content)))
        if not piece:
            raise ValueError(
                f"it is truncated: its {what} needs {size:,} bytes, got {len(content):,}"
            )
        content += piece
    return content

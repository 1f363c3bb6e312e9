import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from probjax import data

GOOD = b"\0\0\x08\x02" + struct.pack(">II", 20, 3) + bytes(range(60))
PACKED = gzip.compress(GOOD)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")]
)
def test_reads_every_type_into_a_native_writable_array(tmp_path, encode_idx, pack, code, dtype):
    expected = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "file").write_bytes(pack(encode_idx(expected, code)))
    array = data.read_idx(tmp_path / "file")
    np.testing.assert_array_equal(array, expected, strict=True)
    assert array.flags.writeable


def test_expands_the_home_folder_and_ignores_the_suffix(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/plain.gz").write_bytes(GOOD)
    assert data.read_idx("~/plain.gz")[1].tolist() == [3, 4, 5]


def test_reads_zero_rows(tmp_path, encode_idx):
    (tmp_path / "file").write_bytes(encode_idx(np.zeros((0, 3), np.uint8)))
    assert data.read_idx(tmp_path / "file").shape == (0, 3)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "truncated: its magic number"),
        (b"<html>Not found</html>", "magic number.*got 3c 68 74 6d"),
        (b"\x02\x08\0\0" + GOOD[4:], "magic number.*got 02 08 00 00"),
        (b"\0\0\x07\x02" + GOOD[4:], "magic number.*got 00 00 07 02"),
        (GOOD[:6], "truncated: its header needs 8 bytes, got 2"),
        (GOOD[:-1], r"truncated: its array of shape \(20, 3\) needs 60 bytes, got 59"),
        (GOOD[:20], "60 bytes, which is more than the file holds"),
        (GOOD + b"\n", r"more than the shape \(20, 3\)"),
        (PACKED[:-12], "gzip stream is truncated or corrupt"),
        (PACKED[:-8] + bytes(4) + PACKED[-4:], "CRC"),
        (PACKED[:10] + b"\xff" * 40, "gzip stream is truncated or corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_reason_and_the_remedy(tmp_path, content, reason):
    (tmp_path / "bad-file").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad-file is not a valid IDX.*{reason}.*copy it again"):
        data.read_idx(tmp_path / "bad-file")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("rows", [100_000, 2**32 - 1])
def test_a_boastful_header_allocates_nothing(tmp_path, pack, rows):
    noise = np.random.default_rng(0).bytes(100_000)
    (tmp_path / "file").write_bytes(pack(struct.pack(">4I", 0x803, rows, 28, 28) + noise))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"shape \({rows}, 28, 28\)"):
            data.read_idx(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_reads_a_file_that_compresses_extremely_well(tmp_path, encode_idx):
    (tmp_path / "file").write_bytes(gzip.compress(encode_idx(np.zeros(10**7, np.uint8))))
    assert data.read_idx(tmp_path / "file").shape == (10**7,)

import gzip
from pathlib import Path

import numpy as np
import pytest

from probjax import data

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
DIGITS = [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
CLOTHES = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]

needs_debian = pytest.mark.skipif(
    not DEBIAN.is_dir(), reason="Debian's dataset-fashion-mnist is not installed"
)


def assert_holds(splits, arrays):
    for (x, y), images, labels in zip(splits, arrays[::2], arrays[1::2], strict=True):
        np.testing.assert_array_equal(x, (images[..., None] / 255).astype("f4"), strict=True)
        np.testing.assert_array_equal(y, labels.astype("i4"), strict=True)


def write_npz(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **dict(zip(["x_train", "y_train", "x_test", "y_test"], arrays, strict=True)))


def dotted(name):
    return name.replace("-idx", ".idx")


@pytest.mark.parametrize(
    ("load", "folder"),
    [
        (data.fashion_mnist, "."),
        (data.fashion_mnist, "raw"),
        (data.fashion_mnist, "FashionMNIST/raw"),
        (data.fashion_mnist, "fashion-mnist"),
        (data.fashion_mnist, "datasets/fashion-mnist"),
        (data.mnist, "."),
        (data.mnist, "MNIST/raw"),
    ],
)
def test_finds_each_layout(tmp_path, write_files, arrays, load, folder):
    write_files(tmp_path / "home/data" / folder, arrays)
    assert_holds(load("~/data"), arrays)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        dotted,
        lambda name: f"{name}.gz",
        lambda name: f"{dotted(name)}.gz",
        lambda name: f"{name}/{name}",
        lambda name: f"{name}/{dotted(name)}",
    ],
)
def test_finds_each_spelling_gzipped_or_not(tmp_path, write_files, arrays, spell, pack):
    write_files(tmp_path, arrays, spell=spell, pack=pack)
    assert_holds(data.mnist(tmp_path), arrays)


def test_passes_over_a_program_named_like_the_data_set(tmp_path, write_files, arrays):
    write_files(tmp_path, arrays)
    (tmp_path / "mnist").write_text("#!/bin/sh")
    assert_holds(data.mnist(tmp_path), arrays)


@pytest.mark.parametrize("root", [".", "datasets", "datasets/mnist.npz"])
def test_reads_the_keras_archive(tmp_path, arrays, root):
    write_npz(tmp_path / "datasets/mnist.npz", arrays)
    assert_holds(data.mnist(tmp_path / root), arrays)


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        (None, "home/.cache/probjax/fashion-mnist"),
        (None, "debian/fashion-mnist"),
        (None, "home/.keras/datasets/fashion-mnist"),
        ("XDG_CACHE_HOME", "home/chosen/probjax/fashion-mnist"),
        ("PROBJAX_DATA", "home/chosen/FashionMNIST/raw"),
        ("KERAS_HOME", "home/chosen/datasets/fashion-mnist"),
    ],
)
def test_default_places(tmp_path, monkeypatch, write_files, arrays, variable, folder):
    if variable:
        monkeypatch.setenv(variable, "~/chosen")
    write_files(tmp_path / folder, arrays)
    assert_holds(data.fashion_mnist(), arrays)
    with pytest.raises(FileNotFoundError, match=r"^MNIST was not found.*download=True"):
        data.mnist(download=False)
    with pytest.raises(FileNotFoundError, match=r"not found in \S*typo\. "):
        data.fashion_mnist(tmp_path / "typo", download=False)


def test_the_keras_archive_is_a_default_place(tmp_path, arrays):
    write_npz(tmp_path / "home/.keras/datasets/mnist.npz", arrays)
    assert_holds(data.mnist(), arrays)


@pytest.mark.parametrize("digits_folder", ["MNIST/raw", "."])
def test_a_root_with_both_gives_each_its_own(tmp_path, write_files, arrays, digits_folder):
    swapped = arrays[2:] + arrays[:2]
    write_files(tmp_path / digits_folder, arrays)
    write_files(tmp_path / "FashionMNIST/raw", swapped)
    assert_holds(data.mnist(tmp_path), arrays)
    assert_holds(data.fashion_mnist(tmp_path), swapped)


@pytest.mark.parametrize(
    ("labels", "right", "wrong", "misnomer"),
    [
        (DIGITS, data.mnist, data.fashion_mnist, "FashionMNIST"),
        (CLOTHES, data.fashion_mnist, data.mnist, "mnist"),
    ],
)
def test_content_outranks_names(tmp_path, write_files, arrays, labels, right, wrong, misnomer):
    arrays[1][:10] = labels
    write_files(tmp_path / misnomer, arrays)
    assert_holds(right(tmp_path / misnomer), arrays)
    with pytest.raises(ValueError, match=r"train-labels\S* is from \S*MNIST, not \S*MNIST"):
        wrong(tmp_path / misnomer)


def test_unknown_content_is_taken_for_what_its_name_says(tmp_path, write_files, arrays):
    write_files(tmp_path / "MNIST/raw", arrays)
    write_npz(tmp_path / "mnist.npz", arrays)
    for root in ("MNIST", "MNIST/raw", "mnist.npz"):
        with pytest.raises(ValueError, match="is named after MNIST"):
            data.fashion_mnist(tmp_path / root)


@pytest.mark.parametrize(
    ("index", "array", "message"),
    [
        (0, np.zeros(12, "u1"), r"train-images.* must hold uint8 images.*shape \(12,\)"),
        (2, np.zeros((11, 8, 8), "u1"), r"t10k-images.*\(N, 28, 28\).*\(11, 8, 8\)"),
        (1, np.zeros((12, 28, 28), "u1"), r"train-labels.* must hold integer labels"),
        (3, np.zeros(10, "u1"), r"t10k-images.* has 11 images and .*t10k-labels.* has 10 labels"),
        (1, np.arange(12, dtype="u1"), "train-labels.* from 0 to 9, got 10 at index 10"),
    ],
)
def test_wrong_contents_are_named(tmp_path, write_files, arrays, index, array, message):
    arrays[index] = array
    write_files(tmp_path, arrays)
    with pytest.raises(ValueError, match=message):
        data.mnist(tmp_path)


def test_images_already_scaled_are_not_scaled_again(tmp_path, arrays):
    write_npz(tmp_path / "mnist.npz", [arrays[0] / 255, *arrays[1:]])
    with pytest.raises(ValueError, match=r"x_train in .*mnist\.npz must hold uint8.*got float64"):
        data.mnist(tmp_path)


def test_a_bad_archive_is_named(tmp_path, arrays):
    path = tmp_path / "mnist.npz"
    np.savez(path, images=arrays[0])
    for content in (path.read_bytes(), path.read_bytes()[:500], b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"mnist\.npz must be an \.npz archive.*copy it again"):
            data.mnist(tmp_path)


def test_a_damaged_file_is_reported_and_left_alone(tmp_path, write_files, arrays):
    path = write_files(tmp_path / "mnist", arrays)[2]
    damaged = path.read_bytes()[:100]
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"t10k-images-idx3-ubyte\.gz.*truncated"):
        data.mnist(tmp_path)
    assert path.read_bytes() == damaged


def test_own_files_are_not_completed_with_published_ones(tmp_path, write_files, arrays):
    write_files(tmp_path, arrays)[3].unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks t10k-labels-idx1-ubyte\."):
        data.mnist(tmp_path)


def test_bad_arguments():
    with pytest.raises(TypeError, match="root must be a path or None, got True"):
        data.mnist(True)
    with pytest.raises(ValueError, match=r"mirror must be an http://.*got '/srv/mnist'"):
        data.mnist(mirror="/srv/mnist")


@needs_debian
def test_the_real_files_pass_the_checksums_and_give_the_known_statistics(tmp_path):
    (x, y), (x_test, y_test) = data.fashion_mnist(tmp_path, mirror=DEBIAN.as_uri(), progress=False)
    assert (x.shape, x_test.shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert (x.min(), x.max()) == (0, 1)
    assert x.mean(dtype="f8") == pytest.approx(0.2860, abs=1e-4)
    assert np.bincount(y).tolist() == [6000] * 10
    assert np.bincount(y_test).tolist() == [1000] * 10


@needs_debian
def test_real_images_are_recognised_without_their_labels(tmp_path, write_files, arrays):
    arrays[3] = np.zeros(10_000, np.uint8)
    path = write_files(tmp_path, arrays)[2]
    path.write_bytes((DEBIAN / path.name).read_bytes())
    with pytest.raises(ValueError, match=r"t10k-images\S* is from Fashion-MNIST, not MNIST"):
        data.mnist(tmp_path)

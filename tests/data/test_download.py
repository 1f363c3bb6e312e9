import dataclasses
import gzip
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from probjax import data
from probjax.data import _download, _mnist
from probjax.data._catalog import FILES

NAMES = [f"{name}.gz" for name in FILES]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path)
        fault = self.server.faults.get(self.path)
        if body is None or fault == "missing":
            self.send_error(404)
            return
        body = fault if isinstance(fault, bytes) else body
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.server.done.wait()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch, arrays, encode_idx):
    """A loopback server that stands in for the publisher of Fashion-MNIST."""
    contents = [encode_idx(array) for array in arrays]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {f"/{n}": gzip.compress(c) for n, c in zip(NAMES, contents, strict=True)}
        server.faults, server.requests, server.done = {}, [], threading.Event()
        publish(
            monkeypatch,
            mirrors=(server.url,),
            sha256=tuple(hashlib.sha256(content).hexdigest() for content in contents),
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.done.set()
        server.shutdown()
        thread.join()


def publish(monkeypatch, **facts):
    monkeypatch.setattr(_mnist, "FASHION_MNIST", dataclasses.replace(_mnist.FASHION_MNIST, **facts))


def files_in(folder):
    return {path.name for path in folder.rglob("*") if path.is_file()}


def test_downloads_once_into_the_cache(server, tmp_path, arrays):
    for _ in range(2):
        (_, y), _ = data.fashion_mnist()
        np.testing.assert_array_equal(y, arrays[1])
    assert len(server.requests) == 4
    assert files_in(tmp_path / "home/.cache/probjax/fashion-mnist") == set(NAMES)


@pytest.mark.parametrize("progress", [True, False])
def test_progress(server, capsys, progress):
    data.fashion_mnist(progress=progress)
    assert (f"{NAMES[0]}: 100%" in capsys.readouterr().err) == progress


def test_downloads_beside_the_other_data_set(server, tmp_path, write_files, arrays):
    write_files(tmp_path / "MNIST/raw", arrays[2:] + arrays[:2])
    (_, y), _ = data.fashion_mnist(tmp_path)
    np.testing.assert_array_equal(y, arrays[1])
    assert files_in(tmp_path / "fashion-mnist") == set(NAMES)


def test_falls_back_on_the_next_mirror(server, monkeypatch):
    publish(monkeypatch, mirrors=(f"{server.url}/gone", server.url))
    data.fashion_mnist()
    assert server.requests[:2] == [f"/gone/{NAMES[0]}", f"/{NAMES[0]}"]


def test_a_chosen_mirror_replaces_the_defaults(server, monkeypatch):
    publish(monkeypatch, mirrors=(f"{server.url}/gone",))
    data.fashion_mnist(mirror=f"{server.url}/")
    assert server.requests == [f"/{name}" for name in NAMES]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("missing", "404"),
        ("cut", "truncated"),
        ("stall", "timed out"),
        pytest.param(b"<html>Please log in</html>", "magic number", id="web page"),
        pytest.param(b"\0\0\x08\x01\0\0\0\x01\x07", "SHA-256 checksum", id="other file"),
        pytest.param(bytes(30_000), "at most 20,000 bytes", id="too large"),
    ],
)
def test_a_failure_leaves_nothing_bad_and_a_retry_resumes(
    server, monkeypatch, tmp_path, fault, reason
):
    monkeypatch.setattr(_download, "_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(_download, "_MAX_BYTES", 20_000)
    server.faults[f"/{NAMES[2]}"] = fault
    with pytest.raises(OSError, match=f"download {NAMES[2]}.*{server.url}.*{reason}.*mirror"):
        data.fashion_mnist(tmp_path)
    assert files_in(tmp_path) == set(NAMES[:2])

    server.faults.clear()
    server.requests.clear()
    data.fashion_mnist(tmp_path)
    assert server.requests == [f"/{name}" for name in NAMES[2:]]


def test_ctrl_c_leaves_nothing(server, monkeypatch, tmp_path):
    during = set()

    def interrupt(*args):
        during.update(files_in(tmp_path))
        raise KeyboardInterrupt

    monkeypatch.setattr(_download.tqdm, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        data.fashion_mnist(tmp_path)
    assert [name.endswith(".part") for name in during] == [True]
    assert files_in(tmp_path) == set()


def test_simultaneous_downloads_share_a_folder(server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: data.fashion_mnist(tmp_path, progress=False), range(4))
        assert [len(x) for (x, _), _ in results] == [12] * 4
    assert files_in(tmp_path) == set(NAMES)

import json
import socket
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from tests.jobs.common import X, Y, bayesian, finish, fit, start, steps_in, values
from tests.jobs.on_two_processes import PARTS, evidence


@pytest.mark.every_jax
@pytest.mark.slow
def test_on_eight_devices():
    suite = "tests/jobs/on_eight_devices.py"
    finish(start("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", suite, devices=8))


def two_processes(folder, terminate=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = f"""
import json, sys, jax
jax.config.update("jax_enable_compilation_cache", False)  # See docs/jobs.md.
jax.distributed.initialize(
    {address!r}, 2, int(sys.argv[1]),
    coordinator_bind_address={address!r}, cluster_detection_method="deactivate",
)
from tests.jobs.on_two_processes import main
print(json.dumps(main({str(folder)!r}, {terminate})))
"""
    return finish(*(start("-c", code, index) for index in (0, 1)), status=143 * terminate)


@pytest.mark.slow
def test_two_processes_stop_together_resume_and_match_one(tmp_path):
    if sys.platform != "linux" or not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives need Linux, and listen at the address of the host name")
    (_, log), (_, other_log) = two_processes(tmp_path, terminate=True)
    step = steps_in(tmp_path / "run")[-1]
    assert 3 <= step < 36
    assert f"SIGTERM: saved step {step} " in log
    assert "SIGTERM: saved" not in other_log

    (first, log), (second, other_log) = two_processes(tmp_path)
    first, second = (json.loads(text.splitlines()[-1]) for text in (first, second))
    assert f"Resuming from step {step} " in log
    assert "epoch 6/6" in log
    assert "epoch" not in other_log
    refusals = first.pop("refusals"), second.pop("refusals")
    assert first == second

    rows = np.arange(75)
    joined = [np.concatenate([rows[p][i : i + 8] for p in PARTS]) for i in range(0, 43, 8)]
    alone = fit(data=[(X[batch], Y[batch]) for batch in joined], epochs=6)
    assert_allclose(first["resumed"], values(alone.model), atol=5e-5)
    assert_array_equal(first["loaded"], first["resumed"])
    for folder in ("model", "run"):  # From two processes to one.
        assert_array_equal(values(pj.load(tmp_path / folder, bayesian())), first["resumed"])
    assert_allclose(first["counted"], [75, rows.mean(), (rows**2).mean()], rtol=1e-6)

    alone = fit(validation_data=(X, Y), patience=3)
    p = pj.predict(alone.model, X, pj.likelihoods.categorical, key=jax.random.key(0))
    assert_allclose(first["shared"], values(alone.model), atol=2e-5)
    assert_allclose(first["val_weight_kl"], alone.history["val_weight_kl"], rtol=1e-5)
    assert_allclose(first["epistemic"], p.epistemic, atol=1e-5)
    assert_allclose(first["evidence"], evidence((X, Y)), rtol=1e-5)
    rules = "model must start the same", "the same in each process", "needs a mesh", "x must be"
    rules += "holds another: its data[1]", "began alike and now differ", "in use by", "checksum"
    assert first["sparse"] == [200_000, 100_000]
    with pytest.raises(ValueError, match="does not match its checksum"):
        pj.load(tmp_path / "altered", bayesian())
    for messages in refusals:
        assert all(rule in message for rule, message in zip(rules, messages, strict=True))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_peak_memory_does_not_grow_with_ten_times_the_rows(tmp_path):
    code = f"""
import re, numpy as np
from tests.jobs.test_resume import quick
for rows in (60_000, 600_000):
    with open(path := f"{tmp_path}/{{rows}}", "wb") as file:
        for _ in range(rows // 1000):
            file.write(np.ones((1000, 256), np.float32))
    quick(np.memmap(path, np.float32, "r", shape=(rows, 256)), batch_size=500, epochs=1)
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
    small, large = map(int, finish(start("-c", code))[0][0].split())
    (tmp_path / "600000").unlink()
    assert large - small < 100_000  # In KiB. The files differ by 540,000.

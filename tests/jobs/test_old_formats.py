import json
import shutil
from pathlib import Path

import jax
from numpy.testing import assert_allclose

import probjax as pj
from tests.jobs import version_1, version_1_draws
from tests.jobs.common import steps_in, values

SAVED = Path(__file__).parent / "saved" / "version-1"


def test_a_version_1_model_opens_and_behaves_as_it_did():
    loaded = pj.load(SAVED / "model", version_1.everything(0))
    found = jax.device_get(version_1.behaviour(loaded))
    expected = json.loads((SAVED / "behaviour.json").read_text())
    assert found.keys() == expected.keys()
    for name in found:
        assert_allclose(found[name], expected[name], rtol=1e-5, err_msg=name)
    assert loaded["classifier"].deterministic is True
    assert loaded["empty"].shape == (0, 2)


def test_a_version_1_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(SAVED / "run", tmp_path / "run")
    assert steps_in(folder) == [4]
    resumed, whole = version_1.run(0, checkpoint_dir=folder), version_1.run(1)
    assert_allclose(values(resumed.model), values(whole.model), atol=1e-5)
    assert_allclose(resumed.history["loss"], whole.history["loss"], rtol=1e-5)


def test_version_1_ensembles_of_draws_open_though_they_share_no_array():
    saved = SAVED.with_name("version-1-draws")
    found = version_1_draws.behaviour(pj.load(saved / "model", version_1_draws.ensembles(0)))
    for name, expected in json.loads((saved / "behaviour.json").read_text()).items():
        assert_allclose(found[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)

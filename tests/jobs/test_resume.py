import errno
import json
import os
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import probjax as pj
from tests.jobs.common import X, Y, bayesian, finish, fit, start, steps_in, values
from tests.marks import mostly_slow

ROWS = np.arange(23, dtype=np.float32)


class Recorder(nnx.Module):
    """Its value depends on every batch, on their order and on the noise."""

    def __init__(self):
        self.w = nnx.Param(jnp.ones(2))


def record(model, batch, *, key, context):
    target = jax.random.normal(key, (2,)) + (0 if batch is None else batch.mean())
    return ((model.w[...] - target) ** 2).sum(), {}


def quick(data=ROWS, **options):
    return fit(Recorder(), data, record, **{"batch_size": 4} | options)


def assert_identical(a, b):
    assert_array_equal(values(a.model), values(b.model))
    assert a.history == b.history


def forget_after(folder, step):
    for later in steps_in(folder):
        if later > step:
            shutil.rmtree(folder / str(later))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_job_that_meets_every_misfortune_ends_bit_identical(tmp_path):
    def job(*misfortune, status):
        return finish(start("-m", "tests.jobs.job", tmp_path, *misfortune), status=status)[0]

    job("kill-in-epoch", status=-signal.SIGKILL)
    assert steps_in(tmp_path)[-1] in (3, 6)
    job("kill-in-save", status=-signal.SIGKILL)
    assert steps_in(tmp_path)[-1] == 9
    assert any(tmp_path.glob("12.*"))
    printed, log = job("terminate", status=143)
    assert not printed
    assert log.startswith("Resuming from step 9")
    assert log.splitlines()[-1].startswith(f"SIGTERM: saved step {steps_in(tmp_path)[-1]} ")
    log = job("disk-full", status=1)[1]  # Orbax's own reports may come before or after the error.
    kept = f"The last good save, {tmp_path}/{steps_in(tmp_path)[-1]}, is whole."
    assert f"fit: cannot write to {tmp_path}: File too large. {kept}" in log
    weights, history = json.loads(job(status=0)[0])
    whole = fit(epochs=5, validation_data=(X[:16], Y[:16]))
    assert (weights, history) == (values(whole.model).tolist(), whole.history)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["21", "24", "25", "PROBJAX_RUN"]
    assert_array_equal(values(pj.load(tmp_path, bayesian(1))), weights)


class Shuffler:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        yield from np.split(self.rng.permutation(ROWS), range(4, 23, 4))


def grain_dataset():
    grain = pytest.importorskip("grain")
    rows = grain.MapDataset.source(ROWS).shuffle(seed=0).repeat()
    return rows.to_iter_dataset(grain.ReadOptions(0, 0)).batch(4)


def grain_loader():
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(23, shuffle=True, seed=0, num_epochs=1)
    batch = grain.transforms.Batch(4)
    return grain.DataLoader(data_source=ROWS, sampler=sampler, operations=[batch])


SOURCES = {
    "arrays": lambda: {"data": ROWS},
    "loader": lambda: {"data": pj.data.Loader(ROWS, 4, key=jax.random.key(1))},
    "shuffling iterable": lambda: {
        "data": Shuffler(),
        "dataset_size": 23,
        "validation_data": Shuffler(),
    },
    "line search": lambda: {"optimizer": optax.lbfgs()},
    "generator": lambda: {
        "data": (ROWS[i : i + 4] for i in range(18)),
        "dataset_size": 23,
        "steps_per_epoch": 6,
    },
    "no data": lambda: {"data": None, "steps_per_epoch": 6},
    "grain dataset": lambda: {"data": grain_dataset(), "dataset_size": 23, "steps_per_epoch": 6},
    "grain loader": lambda: {"data": grain_loader(), "dataset_size": 23},
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", mostly_slow(SOURCES, ["arrays", "loader"]))
def test_every_kind_of_data_resumes_in_and_between_epochs(name, tmp_path):
    source = SOURCES[name]
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "keep_checkpoints": 9}
    whole = quick(**source())
    assert_identical(quick(**source(), **options), whole)
    assert steps_in(tmp_path) == [4, 8, 12, 16, 18]
    for step in (16, 12, 4):
        forget_after(tmp_path, step)
        assert_identical(quick(**source(), checkpoint_dir=tmp_path), whole)


def test_grain_seeks_instead_of_reading_again(tmp_path):
    grain, reads = pytest.importorskip("grain"), []
    rows = grain.MapDataset.source(ROWS).repeat().map(lambda row: reads.append(row) or row)
    data = rows.to_iter_dataset(grain.ReadOptions(0, 0)).batch(4)
    options = {"dataset_size": 23, "steps_per_epoch": 6, "checkpoint_dir": tmp_path}
    quick(data, epochs=9, **options)
    reads.clear()
    quick(data, epochs=10, **options)
    assert len(reads) == 4 * (1 + 6)  # The first batch, for its size, and the new epoch.
    with pytest.raises(ValueError, match="must end, or come with steps_per_epoch"):
        quick(rows, dataset_size=23)


def test_more_epochs_extend_a_run_and_a_finished_one_is_not_trained_again(tmp_path):
    quick(epochs=2, checkpoint_dir=tmp_path)
    seen = []
    for _ in range(2):
        assert_identical(quick(checkpoint_dir=tmp_path, callback=seen.append), quick())
    assert [metrics["epoch"] for metrics in seen] == [3]


def truncate_arrays(step):
    for path in (step / "optimizer").rglob("*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    "damage", [truncate_arrays, lambda step: shutil.rmtree(step) or step.mkdir()]
)
def test_a_damaged_step_falls_back_with_a_warning(damage, tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4}
    whole = quick(**options)
    damage(tmp_path / "18")
    (tmp_path / "99").mkdir()
    with pytest.warns(UserWarning, match="99 is damaged.*Falling back to step 16"):
        assert_identical(quick(**options), whole)
    assert steps_in(tmp_path) == [12, 16, 18]
    assert_identical(quick(**options), whole)


def test_data_that_cannot_be_read_is_never_written_over(tmp_path):
    quick(checkpoint_dir=tmp_path, keep_checkpoints=1)
    truncate_arrays(tmp_path / "18")
    with pytest.raises(ValueError, match=r"no step in .* can be read"):
        quick(checkpoint_dir=tmp_path)
    assert steps_in(tmp_path) == [18]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(checkpoint_dir=folder)
    return folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"data": (X[1:], Y[1:])}, "dataset_size is 75, and this one's is 74"),
        (lambda: {"batch_size": 8}, "batch_size is 16, and this one's is 8"),
        (lambda: {"data": pj.data.Loader((X, Y), 5)}, "batch_size is 16, and this one's is 5"),
        (lambda: {"key": jax.random.key(1)}, r"key is \[0, 0\]"),
        (lambda: {"model": bayesian(width=9)}, "different model.*'loc/layers/0/kernel'"),
        (lambda: {"optimizer": optax.sgd(0.1)}, "different optimizer.*'0/count'"),
        (lambda: {"model": bayesian(prior=pj.Normal(0, 2))}, "other values in 'priors/layers/0"),
        (lambda: {"data": (X[1:], Y[1:]), "dataset_size": 75}, "data_rows is 75"),
        (lambda: {"epochs": 2}, "epochs must be at least the 3"),
    ],
)
def test_another_run_is_refused(options, message, finished):
    before = sorted(finished.rglob("*"))
    with pytest.raises(ValueError, match=message):
        fit(checkpoint_dir=finished, **options())
    assert sorted(finished.rglob("*")) == before


@pytest.mark.slow
def test_a_posterior_s_scales_resume_with_their_moments(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    assert_identical(fit(checkpoint_dir=folder, epochs=4), fit(epochs=4))


def test_runs_and_saves_keep_out_of_each_other(finished, tmp_path):
    with pytest.raises(FileExistsError, match="holds the checkpoints of a run"):
        pj.save(finished, pj.Normal())
    pj.save(tmp_path, pj.Normal())
    with pytest.raises(FileExistsError, match="holds a model saved by"):
        fit(checkpoint_dir=tmp_path)


def test_by_default_the_clock_decides(tmp_path, monkeypatch):
    from probjax.training._resuming import checkpoints

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    def pass_time(metrics):
        clock.now += 1.25 if metrics["epoch"] <= 10 else 200

    monkeypatch.setattr(checkpoints, "time", clock := Clock())
    quick(epochs=16, checkpoint_dir=tmp_path, keep_checkpoints=99, callback=pass_time)
    assert [step // 6 for step in steps_in(tmp_path)] == [2, 5, 11, 13, 15, 16]


def test_a_full_disk_is_named_and_the_model_is_not_lost(tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(metrics):
        monkeypatch.setattr(os, "mkdir", full)

    quick(epochs=1, checkpoint_dir=tmp_path)
    with pytest.raises(OSError, match=r"the disk is full.*last good save.*/6,") as caught:
        quick(epochs=2, checkpoint_dir=tmp_path, callback=fill_disk)
    monkeypatch.undo()
    assert caught.value.errno == errno.ENOSPC
    assert_identical(caught.value, quick(epochs=2))
    assert steps_in(tmp_path) == [6]


def test_sigterm_can_be_caught_and_reaches_the_program_s_own_handler(tmp_path):
    heard = []
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: heard.append(steps_in(tmp_path)))
    try:
        with pytest.raises(pj.Preempted) as caught:
            quick(checkpoint_dir=tmp_path, callback=lambda _: signal.raise_signal(signal.SIGTERM))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (caught.value.code, caught.value.step, heard[0][-1]) == (143, 6, 6)
    assert_identical(caught.value, quick(epochs=1))


def test_sigterm_saves_also_when_it_kills_the_loader_first(tmp_path):
    class Dying:
        def __iter__(self):
            yield ROWS
            signal.raise_signal(signal.SIGTERM)
            raise BrokenPipeError

    with pytest.raises(pj.Preempted):
        quick(checkpoint_dir=tmp_path, validation_data=Dying())
    assert steps_in(tmp_path)[-1] == 6
    assert_identical(quick(checkpoint_dir=tmp_path), quick())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_still_be_terminated(tmp_path):
    def fork(metrics):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    statuses = []
    quick(epochs=1, checkpoint_dir=tmp_path, callback=fork)
    assert statuses == [-signal.SIGTERM]


def test_a_passing_fault_is_not_taken_for_damage(finished, monkeypatch):
    def time_out(*arguments, **options):
        raise TimeoutError

    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", time_out)
    with pytest.raises(TimeoutError):
        pj.load(finished, bayesian())


def test_python_and_numpy_values_in_a_model_and_an_optimiser_come_back(tmp_path):
    def make():
        model = Recorder()
        model.spare, model.table = nnx.Param(1.5), np.arange(3.0)
        model.empty = nnx.Param(jnp.zeros((3, 0)))
        return model

    counting = optax.GradientTransformation(lambda _: 0, lambda g, n, _=None: (g, n + 1))
    options = {"optimizer": optax.chain(counting, optax.sgd(0.1)), "checkpoint_dir": tmp_path}
    fit(make(), ROWS, record, epochs=1, **options)
    result = fit(make(), ROWS, record, epochs=2, validation_data=ROWS, **options)
    assert_array_equal(values(pj.load(tmp_path, make())), values(result.model))
    assert np.isnan(result.history["val_loss"]).tolist() == [True, False]

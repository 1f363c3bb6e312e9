import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import probjax as pj
from tests.jobs import common
from tests.jobs.common import X, Y, steps_in, values
from tests.jobs.test_resume import forget_after

ROWS = np.ones(4, np.float32)
NAN = math.nan


class Counter(nnx.Module):
    """Under `optax.sgd(1.0)`, it counts its steps."""

    def __init__(self):
        self.steps = nnx.Param(jnp.zeros(()))


def scripted(curve, name="nll", **options):
    """A run of one step an epoch, whose held-out metric is `curve[i]` after epoch `i + 1`."""
    table = jnp.asarray(np.pad(np.float32(curve), (1, 11 - len(curve))))

    def objective(model, batch, *, key, context):
        return -model.steps[...], {name: table[context.step]}

    defaults = {"optimizer": optax.sgd(1.0), "epochs": len(curve), "validation_data": ROWS}
    return common.fit(Counter(), ROWS, objective, **defaults | options)


def outcome(result):
    """The best epoch, which the model must be from, and the number of epochs."""
    assert result.model.steps[...] == result.best_epoch
    return result.best_epoch, len(result.history["loss"])


@pytest.mark.parametrize(
    ("curve", "patience", "expected"),
    [
        pytest.param([3, 2, 4, 1, 5, 6, 0], 2, (4, 6), id="waits anew after each best"),
        pytest.param([3, 2, 4, 1], 1, (2, 3), id="one"),
        pytest.param([3, 1, 2], 5, (2, 3), id="epochs run out"),
        pytest.param([2, 1, 1, 1, 0], 2, (2, 4), id="ties"),
        pytest.param([NAN, 2, NAN, 1, -math.inf, NAN, 0], 2, (4, 6), id="not finite"),
    ],
)
def test_it_stops_in_time_and_returns_the_best_epoch(curve, patience, expected):
    assert outcome(scripted(curve, patience=patience)) == expected


@pytest.mark.parametrize(
    ("name", "higher_is_better", "best"),
    [("accuracy", None, 2), ("top5_error", None, 3), ("dice", True, 2), ("accuracy", False, 3)],
)
def test_the_name_or_the_caller_says_which_way_is_better(name, higher_is_better, best):
    options = {"monitor": f"val_{name}", "higher_is_better": higher_is_better}
    assert outcome(scripted([2, 3, 1], name, patience=2, **options)) == (best, 3)


def test_a_training_metric_needs_no_validation_data():
    # It is scored before the epoch's step, and so lags the table by one.
    result = scripted([-1, 5, 5, 5], patience=1, monitor="nll", validation_data=None)
    assert outcome(result) == (2, 3)


def test_the_outcome_is_reported(capsys):
    scripted([2, 1, 3, 0], patience=1, progress=True)
    assert "Stopped early after epoch 3. Keeping epoch 2, with val_nll 1" in capsys.readouterr().err
    assert scripted([2, 1, 3]).best_epoch is None
    assert scripted([], patience=1).best_epoch is None


def test_errors_carry_the_best_model():
    def interrupt(metrics):
        if metrics["epoch"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        scripted([2, 1, 3, 0], patience=5, callback=interrupt)
    assert (caught.value.best_model.steps[...], caught.value.model.steps[...]) == (2, 3)
    with pytest.raises(pj.NonFiniteLossError, match=r"val_nll was NaN .* up to epoch 2") as caught:
        scripted([NAN, NAN, 1], patience=2)
    assert (caught.value.best_model, caught.value.model.steps[...]) == (None, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_data": None}, r"needs validation_data .* one of \['loss', 'nll'\]"),
        ({"monitor": "val_nl"}, r"one of \['val_loss', 'val_nll', 'loss', 'nll'\], got 'val_nl'"),
        ({"name": "dice", "monitor": "val_dice"}, "Pass higher_is_better"),
        ({"name": "neg_mse", "monitor": "val_neg_mse"}, "Pass higher_is_better"),
        ({"patience": 0}, "patience must be"),
        ({"monitor": min}, "monitor must be a metric's name"),
        ({"higher_is_better": "max"}, "higher_is_better must be True or False"),
    ],
)
def test_mistakes_raise_before_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        scripted([1], **{"patience": 1} | options)
    assert not hasattr(caught.value, "history")


def test_a_stopped_run_stays_stopped_unless_patience_grows(tmp_path):
    def run(**options):
        saving = {"checkpoint_dir": tmp_path, "keep_checkpoints": 1}
        return scripted([3, 1, 4, 5, 0, 6, 7, 8, 9], **{"epochs": 7} | saving | options)

    assert outcome(run(patience=2)) == outcome(run(patience=2, epochs=8)) == (2, 4)
    assert steps_in(tmp_path) == [4]
    assert pj.load(tmp_path, Counter()).steps[...] == 2
    with pytest.raises(ValueError, match="its monitor is 'val_nll', and this one's is 'val_loss'"):
        run(patience=2, monitor="val_loss")
    assert outcome(run(patience=3)) == (5, 7)


@pytest.mark.slow
def test_patience_that_is_added_to_a_run_counts_from_there(tmp_path):
    curve = [0, 5, 4, 3, 6, 7]
    scripted(curve, epochs=2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="it had no patience"):
        scripted(curve, patience=1, checkpoint_dir=tmp_path)
    result = scripted(curve, patience=1, checkpoint_dir=tmp_path, allow_changes=True)
    assert outcome(result) == (4, 5)
    assert scripted(curve, checkpoint_dir=tmp_path).model.steps[...] == 6


def network(seed=0):
    rngs = nnx.Rngs(seed)
    layers = [nnx.Linear(4, width, use_bias=False, rngs=rngs) for width in (4, 2)]
    return nnx.Sequential(nnx.BatchNorm(4, use_bias=False, rngs=rngs), *layers)


SCHEDULE_FREE = optax.contrib.schedule_free_adamw(0.05)
CASES = {
    "averaged means": lambda: (
        pj.nn.bayesianize(network(), select="layers/1"),
        {"trainable": "kernel"},
    ),
    "schedule free": lambda: (network(), {"optimizer": SCHEDULE_FREE}),
}


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("case", CASES)
def test_the_best_model_is_that_of_a_shorter_run_across_a_resume_too(tmp_path, case):
    model, options = CASES[case]()
    # The better it learns, the worse it does on the opposite labels.
    options = options | {"data": (X[:64], Y[:64]), "validation_data": (X[:16], 1 - Y[:16])}
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 3, "keep_checkpoints": 2}
    stopping = {"epochs": 20, "patience": 3} | saving | options
    whole = common.fit(model, **stopping)
    assert whole.best_epoch == 1 + np.argmin(whole.history["val_nll"])
    assert steps_in(tmp_path)[0] > 4 * whole.best_epoch
    forget_after(tmp_path, steps_in(tmp_path)[0])
    resumed = common.fit(model, **stopping)
    loaded = pj.load(tmp_path, model)
    again = common.fit(loaded, **stopping)
    shorter = common.fit(model, epochs=whole.best_epoch, **options)
    for result in (whole, resumed, again):
        assert (result.best_epoch, result.history) == (whole.best_epoch, whole.history)
        assert_array_equal(values(result.model), values(shorter.model))
        assert_array_equal(values(result.opt_state), values(shorter.opt_state))
    assert_array_equal(values(loaded), values(shorter.model))

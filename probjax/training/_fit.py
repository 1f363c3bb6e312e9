"""``fit``: checks its arguments, and assembles the training loop."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array
from jax.sharding import Mesh

from probjax._checks import as_key, check_callable, check_count
from probjax._promotion import standard_promotion
from probjax.data import NoData, Position, Source, as_source
from probjax.nn import Freezing, ShardParams, adapt, as_given, hand_back, place
from probjax.training._early_stopping import EarlyStopping, check_monitor, is_higher_better
from probjax.training._loop import Loop
from probjax.training._objectives import Objective
from probjax.training._progress import Progress
from probjax.training._resuming.preemption import Preempted
from probjax.training._runner import Runner
from probjax.training._sample_weights import Weighting
from probjax.training._step import TrainState, for_evaluation


@dataclasses.dataclass(frozen=True)
class FitResult:
    """What ``fit`` returns.

    Attributes:
        model: The trained model, in evaluation mode. With ``patience``, that of the best epoch.
            An Equinox model comes back as one. A Linen module or a function comes back as an NNX
            module, with the trained ``variables``.
        history: For ``"loss"`` and each metric, its weighted mean over each epoch. Those of the
            validation data start with ``"val_"``.
        opt_state: The optimiser's state that goes with ``model``.
        best_epoch: With ``patience``, the epoch after which ``monitor`` was best. The first is 1.
    """

    model: Any
    history: dict[str, list[float]]
    opt_state: Any = dataclasses.field(default=None, repr=False)
    best_epoch: int | None = None


@standard_promotion
def fit(
    model: Any,
    objective: Objective,
    data: Any = None,
    *,
    key: Array,
    optimizer: optax.GradientTransformation | None = None,
    epochs: int,
    batch_size: int = 128,
    steps_per_epoch: int | None = None,
    validation_data: Any = None,
    dataset_size: int | None = None,
    trainable: Any = None,
    patience: int | None = None,
    monitor: str = "val_nll",
    higher_is_better: bool | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
    allow_changes: bool = False,
    mesh: Mesh | None = None,
    shard_params: ShardParams = None,
    progress: bool = True,
    callback: Callable[[dict[str, float]], Any] | None = None,
    params: Any = None,
) -> FitResult:
    """The training loop: minibatch gradient descent on a copy of ``model``, in compiled calls.

    Whatever ends training early, Ctrl-C too, carries the last good model as ``error.model`` and
    the finished epochs as ``error.history``. With ``patience`` it also has ``error.best_model``.

    Args:
        model: An NNX or Equinox module; or, with ``params``, a Linen module or a function. It is
            left unchanged.
        objective: Such as ``elbo(likelihood)``.
        data: A pytree of arrays with equal row counts, such as ``(x, y)`` or
            ``(x, y, weights)``, which is shuffled for each epoch; or an iterable of batches, which
            is gone through once for each epoch; or ``None`` for an objective that needs none, such
            as ``variational``.
        key: Decides the order of the rows and all noise.
        optimizer: From Optax. By default ``optax.adam(1e-3)``.
        epochs: Passes over the data.
        batch_size: Rows in a batch of arrays, over all devices. A shorter last batch is used too.
        steps_per_epoch: The steps in one entry of the history. Needed with no data. With an
            iterable, it makes the whole run one pass, as suits one that repeats for ever.
        validation_data: Like ``data``. Scored in evaluation mode after each epoch.
        dataset_size: The number of rows, whatever their weights, which scales the KL. Needed for an
            iterable that is not a list and has no ``dataset_size`` attribute.
        trainable: Which parameters to train, for fine-tuning: a part of a name such as ``"head"``,
            ``nnx.LoRAParam``, or any other ``select`` of ``bayesianize``. The rest are frozen, with
            the batch statistics of their layers. By default all are trained.
        patience: For early stopping: training ends after this many epochs in a row without a better
            ``monitor``. The best epoch's model is returned, also if ``epochs`` comes first.
        monitor: A key of the history. By default the held-out negative log-likelihood, which unlike
            ``"val_loss"`` holds no KL.
        higher_is_better: Which way ``monitor`` improves. By default its name decides, as in
            ``"val_accuracy"`` or ``"val_mse"``, and any other name is an error.
        checkpoint_dir: A folder or ``gs://`` URL to save the run to, in the background. The same
            call then goes on from the latest checkpoint, and ends as if it had never stopped.
        checkpoint_every: Steps between checkpoints. By default the clock decides: after 2 seconds,
            then at doubling times, and at last every 5 minutes.
        keep_checkpoints: How many of the latest to keep.
        allow_changes: Whether to go on from a checkpoint although the data, the key, the objective,
            the optimiser or the model's settings have changed. By default that is an error.
        mesh: Devices to split each batch over, for multi-GPU or TPU data parallelism. By default
            the mesh that is active or that the model lives on, if any.
        shard_params: An axis of the mesh to split each parameter over, or a function ``(name,
            shape) -> PartitionSpec``. By default parameters stay split as they are, or are copied.
        progress: Whether to show the loss and the time left: as a bar, or in a log as lines.
        callback: Called after each epoch, in the first process, with a dictionary of its metrics,
            ``"epoch"`` and ``"step"``.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        The trained model, the history of its metrics and the optimiser's state.

    Raises:
        NonFiniteLossError: If the loss or an update is NaN or infinite, or ``monitor`` always is.
        Preempted: On SIGTERM with a ``checkpoint_dir``, once the run is saved.
        FileExistsError: If another job is using ``checkpoint_dir``.
    """
    given, model = model, adapt(model, params, "fit")
    if not callable(objective):
        raise TypeError(
            f"fit: objective must be a function such as pj.elbo(...), got {objective!r}"
        )
    if callback is not None:
        check_callable("fit: callback", callback)
    epochs = check_count(epochs, "epochs", "fit", minimum=0)
    batch_size = check_count(batch_size, "batch_size", "fit")
    keep_checkpoints = check_count(keep_checkpoints, "keep_checkpoints", "fit")
    steps_per_epoch = _count_or_none(steps_per_epoch, "steps_per_epoch")
    dataset_size = _count_or_none(dataset_size, "dataset_size")
    checkpoint_every = _count_or_none(checkpoint_every, "checkpoint_every")
    if checkpoint_every is not None and checkpoint_dir is None:
        raise ValueError(
            f"fit: checkpoint_every needs a checkpoint_dir, got {checkpoint_every} and none"
        )
    if not isinstance(allow_changes, bool):
        raise TypeError(f"fit: allow_changes must be True or False, got {allow_changes!r}")
    if allow_changes and checkpoint_dir is None:
        raise ValueError("fit: allow_changes needs a checkpoint_dir, got True and none")
    patience = _count_or_none(patience, "patience")
    _check_stopping(monitor, higher_is_better)
    key = as_key(key, "fit")
    freezing = Freezing.of(model, trainable, "fit")  # While its submodules are the caller's own.
    model, placement = place(model, mesh, shard_params, "fit", data)
    shared = {"key": jax.random.key_data(key).tolist(), "epochs": epochs, "batch_size": batch_size}
    shared |= {"patience": patience, "monitor": monitor, "higher_is_better": higher_is_better}
    told = placement.from_all(shared)
    if any(other != shared for other in told):
        raise ValueError(f"fit: {', '.join(shared)} must be the same in each process, got {told}")
    order_key, step_key, validation_key = jax.random.split(key, 3)

    source: Source
    if data is not None:
        sizes = {"dataset_size": dataset_size, "steps": steps_per_epoch}
        source = as_source(data, "data", placement, batch_size, key=order_key, **sizes)
    elif steps_per_epoch is not None:
        source = NoData(steps_per_epoch, dataset_size)
    else:
        raise ValueError("fit: give data, or else steps_per_epoch, got neither")
    if source.dataset_size is None:
        raise ValueError(
            "fit: an iterable of batches needs dataset_size, its number of rows, to scale the KL; "
            f"got a {type(data).__name__} and dataset_size=None"
        )
    validation = None
    if validation_data is not None:
        validation = as_source(validation_data, "validation_data", placement, batch_size)

    optimizer = optax.adam(1e-3) if optimizer is None else optimizer
    with placement.active():
        state = TrainState._start(model, optimizer, freezing)
    state, position, checkpoints, stopping = placement.settle(state), Position(), None, None
    if patience is not None:
        check_monitor(monitor, state, objective, source, validation, placement)
        higher = is_higher_better(monitor) if higher_is_better is None else higher_is_better
        stopping = EarlyStopping(monitor, higher, patience)

    def model_of(state: TrainState) -> Any:
        return as_given(hand_back(for_evaluation(state), placement), given)

    with contextlib.ExitStack() as claims:
        if checkpoint_dir is not None:
            # Orbax takes a second to import.
            from probjax.training._resuming.checkpoints import Checkpoints
            from probjax.training._resuming.fingerprint import Fingerprint

            checkpoints = Checkpoints(
                checkpoint_dir, checkpoint_every, keep_checkpoints, stopping, placement
            )
            claims.enter_context(checkpoints.claim())
            run = Fingerprint(state, objective, source, validation, key, epochs, placement)
            state, position = checkpoints.restore(state, run, epochs, allow_changes)
        weighting = Weighting(objective, model, source, placement)
        runner = Runner(state, weighting, step_key, source.dataset_size, placement)
        claims.callback(runner.close)
        shown = Progress(progress and placement.is_first_process, epochs, source.steps, runner.step)
        loop = Loop(runner, position, epochs, checkpoints, stopping, shown, placement)
        try:
            loop.run(source, validation, validation_key, callback)
        except (Exception, KeyboardInterrupt, Preempted) as error:
            vars(error).update(model=model_of(runner.state), history=position.history)
            error.add_note("The last good model is this exception's `model` attribute.")
            if stopping:
                vars(error)["best_model"] = stopping.best and model_of(stopping.best.state)
            raise
    state, opt_state, best_epoch = runner.state, runner.state.opt_state, None
    if stopping and stopping.best:
        state, opt_state, best_epoch = stopping.best.state, stopping.best.opt_state, stopping.epoch
    return FitResult(model_of(state), position.history, placement.hand_back(opt_state), best_epoch)


def _check_stopping(monitor: Any, higher_is_better: Any) -> None:
    if not isinstance(monitor, str):
        raise TypeError(f"fit: monitor must be a metric's name, such as 'val_nll', got {monitor!r}")
    if not isinstance(higher_is_better, bool | None):
        raise TypeError(f"fit: higher_is_better must be True or False, got {higher_is_better!r}")


def _count_or_none(value: Any, name: str) -> int | None:
    return None if value is None else check_count(value, name, "fit")

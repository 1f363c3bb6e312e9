"""What each of two processes on loopback does. `test_scale.py` starts them."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
from etils import epath
from flax import nnx
from jax.experimental.multihost_utils import process_allgather, sync_global_devices

import probjax as pj
from probjax._devices import Placement
from probjax._storage.lock import Lease
from probjax.data import as_source
from tests.jobs.common import X, Y, bayesian, fit, values
from tests.jobs.job import at_step

PARTS = slice(0, 43), slice(43, 75)  # The second runs out first, and the first ends unevenly.


def whole(model):
    return values(process_allgather(jax.tree.leaves(model), tiled=True)).tolist()


def refusal(call):
    try:
        call()
    except (ValueError, FileExistsError) as error:
        return str(error)


def sizes_of_sparse_data(mesh, index):
    """Data that differ in one entry are parts, and data that differ by rounding are the same."""
    own, rounded = np.zeros((100_000, 3), np.float32), np.ones((100_000, 3), np.float32)
    own[77_777, index], rounded[5] = 1e-9, 1 + 1e-7 * index
    placement = Placement(jax.sharding.Mesh(mesh.devices, mesh.axis_names), ("data",))
    return [as_source(x, "data", placement, 16).dataset_size for x in (own, rounded)]


def alter_a_checksum(saved, copy):
    if jax.process_index() == 0:
        path = next(shutil.copytree(saved, copy).rglob("manifest.json"))
        manifest = json.loads(path.read_text())
        split = [entry for entry in manifest["model"]["arrays"] if "shards" in entry]
        split[1]["shards"][1]["crc32"] ^= 1
        path.write_text(json.dumps(manifest))
    sync_global_devices("altered")
    return copy


def save_to_a_folder_in_use(folder):
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 1:
            (lease := Lease(epath.Path(folder), "test")).acquire()
            stack.callback(lease.release)
        sync_global_devices("in use")
        pj.save(folder, bayesian())


class Drifting:
    """The same first batch in each process, and then their own."""

    dataset_size = 16

    def __iter__(self):
        yield X[:8], Y[:8]
        yield X[8:16] + jax.process_index(), Y[8:16]


def evidence(data, **options):
    model, likelihood = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), pj.likelihoods.categorical
    return float(
        pj.laplace_posterior(model, data, likelihood, batch_size=16, **options).log_evidence
    )


def main(folder, terminate):
    index, folder = jax.process_index(), Path(folder)
    mesh, own = jax.make_mesh((2,), ("data",)), (X[PARTS[index]], Y[PARTS[index]])
    if terminate:  # In both, so that they trace from the same lines. See docs/jobs.md.
        at_step(3, lambda: index == 1 and os.kill(os.getpid(), signal.SIGTERM))
    options = {"mesh": mesh, "shard_params": "data", "epochs": 6, "progress": True}
    loader = pj.data.Loader(own, 8)
    resumed = fit(data=loader, checkpoint_dir=folder / "run", checkpoint_every=16, **options)
    pj.save(folder / "model", resumed.model)

    sizes = []

    def count(model, rows, *, key, context):
        sizes.append(context.dataset_size)
        return 0 * model.loc["layers/0/kernel"][...].sum(), {"row": rows, "square": rows**2}

    counted = fit(data=np.arange(75.0)[PARTS[index]], objective=count, mesh=mesh, epochs=1)
    shared = fit(mesh=mesh, validation_data=own, patience=3)
    p = pj.predict(shared.model, X, pj.likelihoods.categorical, key=jax.random.key(0), mesh=mesh)
    relabelled = pj.data.Loader((own[0], own[1] ^ (np.arange(len(own[1])) == 20 * index - 1)), 8)
    altered = alter_a_checksum(folder / "model", folder / "altered")
    return {
        "sparse": sizes_of_sparse_data(mesh, index),
        "evidence": [evidence(data, mesh=mesh) for data in (own, (X, Y))],
        "resumed": whole(resumed.model),
        "loaded": whole(pj.load(folder / "model", resumed.model)),
        "counted": [sizes[0], *counted.history["row"], *counted.history["square"]],
        "shared": values(shared.model).tolist(),
        "val_weight_kl": shared.history["val_weight_kl"],
        "epistemic": p.epistemic.tolist(),
        "refusals": [
            refusal(lambda: fit(bayesian(index), mesh=mesh)),
            refusal(lambda: fit(key=jax.random.key(index), mesh=mesh)),
            refusal(lambda: fit(checkpoint_dir=folder / "other")),
            refusal(lambda: pj.predict(bayesian(), own[0], pj.Normal, method="mean", mesh=mesh)),
            refusal(lambda: fit(data=relabelled, checkpoint_dir=folder / "run", **options)),
            refusal(lambda: fit(data=Drifting(), mesh=mesh)),
            refusal(lambda: save_to_a_folder_in_use(folder / "model")),
            refusal(lambda: pj.load(altered, resumed.model)),
        ],
    }

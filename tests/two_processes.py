"""One of the two processes of `test_two_processes.py`. Prints its parameters as JSON."""

import json
import sys

import jax
import numpy as np
import pytest

import gradtx

START = np.arange(5, dtype=np.float32)
GRADS = np.random.default_rng(0).normal(size=(10, 2, 5)).astype(np.float32)
GRADS[3, 1, 0] = np.nan
TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)
INNER = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1))


def migrated():
    """Adam's `mu` for a table that is renamed, grown, cut into ZeRO's shards and cut by columns."""
    mesh, tx = jax.make_mesh((2,), ("i",)), gradtx.adam(0.1)

    def on_mesh(x, *spec):
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

    old = {"a": on_mesh(TABLE, "i")}
    _, state = jax.jit(tx.step)(old, tx.init(old), old)
    zero = gradtx.chain(gradtx.data_parallel("i", shard_state=True), tx)
    grown = np.ones((6, 2), np.float32)
    whole, cut = {"b": on_mesh(grown)}, {"b": on_mesh(grown, None, "i")}
    state = gradtx.migrate_state(tx, state, old, zero, whole, {"a": "b"}, report=None)
    state = gradtx.migrate_state(zero, state, whole, tx, cut, report=None)
    mu = state["adam"]["mu"]["b"]
    assert mu.addressable_data(0).shape == (6, 1) and state["adam"]["count"].item() == 1
    return np.asarray(on_mesh(mu)).tolist()


def main(address, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    tx = gradtx.chain(gradtx.skip_nonfinite(), gradtx.data_parallel("i", shard_state=True), INNER)
    params, step, skipped = START[None], jax.pmap(tx.step, "i"), []
    state = jax.pmap(tx.init, "i")(params)
    for grads in GRADS:
        params, state = step(grads[rank][None], state, params)
        skipped.append(gradtx.metrics(state)["skipped"].item())
    with pytest.raises(ValueError, match="each process sees only its own shards"):
        gradtx.migrate_state(tx, state, START, INNER, START)
    with pytest.raises(ValueError, match="each process sees only its own shards"):
        gradtx.migrate_state(INNER, jax.pmap(INNER.init)(params), START, tx, START)
    found = {"params": np.asarray(params)[0].tolist(), "skipped": skipped}
    print(json.dumps(found | {"migrated": migrated()}))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

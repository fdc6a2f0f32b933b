"""One of the two processes of `test_two_processes.py`. Prints its parameters as JSON."""

import json
import sys

import jax
import numpy as np

import gradtx

START = np.arange(5, dtype=np.float32)
GRADS = np.random.default_rng(0).normal(size=(10, 2, 5)).astype(np.float32)
GRADS[3, 1, 0] = np.nan
INNER = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1))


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
    print(json.dumps({"params": np.asarray(params)[0].tolist(), "skipped": skipped}))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

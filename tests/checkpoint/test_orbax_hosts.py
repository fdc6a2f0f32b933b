"""ZeRO shards on two processes, through Orbax. Run as a module, this file is one of the two."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx


@pytest.mark.sweep
def test_each_process_gets_its_own_shard_back(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS" and "proxy" not in k.lower()}
    command = [
        sys.executable,
        "-m",
        "tests.checkpoint.test_orbax_hosts",
        address,
        tmp_path / "step",
    ]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    workers = [subprocess.Popen([*command, rank], env=env, **options) for rank in "01"]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert [x.splitlines()[-1] for x in outputs] == ["[1.0, 2.0, 3.0]", "[4.0, 5.0, 0.0]"]


def main(address, path, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(jax.devices(), ("i",))
    tx = gradtx.chain(gradtx.data_parallel("i", shard_state=True), gradtx.sgd(0.1, 0.9))
    params = jax.device_put(np.arange(1, 6, dtype=np.float32), NamedSharding(mesh, P()))
    specs = jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, params))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=(specs, specs), check_vma=False)
    def states(params):
        return tx.init(params), tx.update(params, tx.init(params))[1]

    fresh, state = states(params)
    with pytest.raises(ValueError, match="several hosts. Save it with Orbax"):
        gradtx.export_state(tx, state, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
        restored = checkpointer.restore(path, fresh)
    print(restored["trace"]["trace"].addressable_data(0).tolist())
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))

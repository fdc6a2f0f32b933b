"""Muon's arithmetic and temporaries on each of several devices, by the CPU's compiler.

Nothing runs, so these figures repeat exactly, and are not timings.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gradtx
from benchmarks import harness, results

AXES = ("x", "y")
SPECS = {"replicated": (), "by rows": (AXES,), "by columns": (None, AXES)}


def layers(count: int, width: int, stacked: bool, mesh: Any = None, spec: Any = ()) -> Any:
    """The four matrices of each transformer layer, as abstract arrays."""
    lead = (count,) if stacked else ()
    sharding = mesh and NamedSharding(mesh, PartitionSpec(*[None] * len(lead), *spec))
    one = {
        name: jax.ShapeDtypeStruct((*lead, m * width, n * width), jnp.float32, sharding=sharding)
        for name, (m, n) in {"qkv": (1, 3), "out": (1, 1), "fc": (1, 4), "proj": (4, 1)}.items()
    }
    return one if stacked else [one] * count


def muon(library: Any, params: Any, **options: Any) -> Any:
    axes = jax.tree.map(lambda _: library.MuonDimensionNumbers(-2, -1), params)
    return library.muon(0.02, muon_weight_dimension_numbers=axes, **options)


def compiled(tx: Any, params: Any) -> Any:
    """The donating step, with each slot sharded as its parameter is."""
    sharding = jax.tree.leaves(params)[0].sharding
    state = jax.eval_shape(tx.init, params)
    state = jax.tree.map(lambda x: x.update(sharding=sharding) if x.ndim > 1 else x, state)
    step = jax.jit(harness.through_update(tx, optax.apply_updates), donate_argnums=(0, 1))
    return step.lower(params, state, params).compile()


def under_data_parallel(params: Any, mesh: Any, shard_state: bool) -> Any:
    tx = gradtx.chain(gradtx.data_parallel("x", shard_state), muon(gradtx, params))

    def step(params: Any, grads: Any) -> Any:
        return tx.step(grads, tx.init(params), params)[0]

    whole = PartitionSpec()
    mapped = jax.shard_map(step, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(mapped).lower(params, params).compile()


def mesh_of(*shape: int) -> Any:
    return jax.make_mesh(shape, AXES, (AxisType.Auto,) * 2)


def arithmetic(count: int, width: int) -> str:
    rows = []
    for stacked in False, True:
        params = layers(count, width, stacked)
        alone = compiled(muon(gradtx, params), params).cost_analysis()["flops"]
        for devices in 4, 8:
            mesh = mesh_of(devices, 1)
            steps = [
                compiled(
                    muon(gradtx, params, shard_over=AXES), layers(count, width, stacked, mesh, x)
                )
                for x in SPECS.values()
            ]
            steps += [under_data_parallel(params, mesh, zero) for zero in (False, True)]
            shares = [f"{devices * x.cost_analysis()['flops'] / alone:.2f}" for x in steps]
            rows.append(["stacked" if stacked else "unstacked", str(devices), *shares])
    return results.markdown(["Layers", "Devices", *SPECS, "data_parallel", "ZeRO"], rows)


def temporaries(count: int, width: int) -> str:
    rows = []
    for stacked in False, True:
        for mesh in None, mesh_of(2, 2):
            params = layers(count, width, stacked, mesh, AXES)
            txs = [muon(optax.contrib, params), muon(gradtx, params)]
            txs += [muon(gradtx, params, shard_over=AXES)] if mesh else []
            sizes = [compiled(tx, params).memory_analysis().temp_size_in_bytes for tx in txs]
            cells = [f"{size / 2**20:.1f}" for size in sizes] + ([] if mesh else [""])
            rows.append(["stacked" if stacked else "unstacked", "2 x 2" if mesh else "1", *cells])
    return results.markdown(["Layers", "Devices", "Optax, MiB", "gradtx", "shard_over"], rows)


def run(width: int = 512) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print("Each device's FLOPs for 6 layers, as a multiple of an equal share of one device's:")
    print(arithmetic(6, width), flush=True)
    print("Each device's temporaries for 16 layers:")
    print(temporaries(16, width))

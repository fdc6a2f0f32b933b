"""Compiles gradtx and Optax for a TPU v5e and an H100, on a machine that has neither.

These are compiler figures: they repeat exactly, but nothing runs, so none of them is a timing. The
TPU sections need the `libtpu` that `jax[tpu]` names. The GPU ones need JAX's CUDA plugin,
`jax-cuda12-plugin[with-cuda]`.
"""

import os

# Before JAX is imported. Left to itself, libtpu asks a cloud metadata server what it is running on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
)

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AxisType, Mesh, NamedSharding, SingleDeviceSharding

import gradtx
from benchmarks import results, workloads
from benchmarks.field import Trees
from benchmarks.harness import through_step, through_update
from benchmarks.hlo import bytes_moved, host_waits, kernels
from benchmarks.recipes import DECAY, PRECISION_OPTIONS, RATE, clipped_adamw
from benchmarks.sections import Table, at_most, print_sections
from benchmarks.workloads import PyTree

# A GpuTargetConfigProto, in text form.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 22 }
runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85049802752 memory_bandwidth: 3352320000000
}
"""

_NO_TUNING = {"xla_gpu_autotune_level": "0"}

GUARDED = {
    "Optax": clipped_adamw(optax),
    "Optax, apply_if_finite": optax.apply_if_finite(clipped_adamw(optax), 10),
    "gradtx": clipped_adamw(gradtx),
    "gradtx, loss scale": gradtx.chain(gradtx.dynamic_loss_scale(), clipped_adamw(gradtx)),
}


class Compiler:
    """Compiles steps with the parameters and state donated, and can keep each one's HLO."""

    def __init__(self, dump: Path | None) -> None:
        self._dump = dump

    def on_device(self, name: str, tx: Any, shapes: PyTree, device: Any, **options: str) -> Any:
        apply_updates = (gradtx if isinstance(tx, gradtx.Transform) else optax).apply_updates
        both = shapes, jax.eval_shape(tx.init, shapes)
        placed = jax.tree.map(lambda x: x.update(sharding=SingleDeviceSharding(device)), both)
        return self.compile(name, through_update(tx, apply_updates), *placed, options)

    def compile(
        self, name: str, step: Any, params: PyTree, state: PyTree, options: Any = None
    ) -> Any:
        shardings = jax.tree.map(lambda x: x.sharding, (params, state))
        jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings)
        compiled = jitted.lower(params, state, params).compile(options)
        if self._dump:
            self._dump.mkdir(parents=True, exist_ok=True)
            (self._dump / f"{name.replace(',', '').replace(' ', '_')}.hlo").write_text(
                compiled.as_text()
            )
        return compiled


def tpu(trees: Trees, compiler: Compiler) -> Table:
    """TPU v5e compiler: clip + AdamW on 124M parameters"""
    device, shapes, table = get_topology_desc("v5e:2x2", "tpu").devices[0], trees["gpt2"], {}

    def words(compiled: Any) -> float:
        return compiled.cost_analysis()["bytes accessed"] / workloads.nbytes(shapes)

    for name, tx in GUARDED.items():
        compiled = compiler.on_device(name, tx, shapes, device)
        # The compiler prefetches some arrays into on-chip memory, and its count includes each of
        # those copies on top of the kernel's own access. Without them, it counts HBM traffic alone.
        direct = compiler.on_device(f"{name} direct", tx, shapes, device, xla_msa_enable="false")
        table[name] = {
            "Words a parameter": words(compiled),
            "With prefetching off": words(direct),
            "Temporaries, MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
        }
    at_most(table["gradtx, loss scale"], {"Words a parameter": 12, "Temporaries, MB": 50})
    return table


def _with_state(tx: Any, params: PyTree, device: Any) -> tuple[PyTree, PyTree]:
    both = params, jax.eval_shape(tx.init, params)
    return jax.tree.map(lambda x: x.update(sharding=SingleDeviceSharding(device)), both)


def tpu_fused(trees: Trees, compiler: Compiler) -> Table:
    """TPU v5e compiler: bytes a parameter for AdamW through `step`, on one bfloat16 leaf"""
    device, table = get_topology_desc("v5e:2x2", "tpu").devices[0], {}
    leaf = jax.ShapeDtypeStruct((8, 1024, 4096), jnp.bfloat16)
    adamw = gradtx.adamw(RATE, weight_decay=DECAY)
    for option in ("bfloat16", "bfloat16, int8 state", "master 32", "master 24, int8 state"):
        for suffix, first in (("", ()), (", fused", (gradtx.fused(strict=True),))):
            tx = gradtx.chain(*first, *PRECISION_OPTIONS[option][1], adamw)
            both = _with_state(tx, leaf, device)
            name = f"gradtx, {option}{suffix}"
            compiled = compiler.compile(name, through_step(tx), *both)
            # The gradient is read, and the parameter and the state are read and written.
            least = (workloads.nbytes(leaf) + 2 * workloads.nbytes(both)) / leaf.size
            moved = compiled.cost_analysis()["bytes accessed"] / leaf.size
            table[name] = {
                "Least possible": least,
                "Moved": moved,
                "Times the least": moved / least,
                "Temporaries": compiled.memory_analysis().temp_size_in_bytes / leaf.size,
            }
            if first:
                at_most(table[name], {"Times the least": 1.3, "Temporaries": 0.25})
    return table


def gpu(trees: Trees, compiler: Compiler) -> Table:
    """H100 compiler: clip + AdamW on 124M parameters"""
    table = _on_h100(GUARDED, trees["gpt2"], compiler)
    at_most(table["gradtx, loss scale"], {"Kernels": table["Optax"]["Kernels"] + 5})
    return table


def gpu_bytes(trees: Trees, compiler: Compiler) -> Table:
    """H100 compiler: bytes a parameter for clip + AdamW through `step`, on one bfloat16 leaf"""
    device, table = _h100(), {}
    leaf = jax.ShapeDtypeStruct((8, 1024, 4096), jnp.bfloat16)
    for option in ("bfloat16", "bfloat16, int8 state", "master 32", "master 24, int8 state"):
        tx = gradtx.chain(*PRECISION_OPTIONS[option][1], clipped_adamw(gradtx))
        both = _with_state(tx, leaf, device)
        name = f"gradtx, {option}"
        compiled = compiler.compile(name, through_step(tx), *both, _NO_TUNING)
        # The gradient is read twice, and the parameter and the state are read and written.
        least = 2 * (workloads.nbytes(leaf) + workloads.nbytes(both)) / leaf.size
        moved = bytes_moved(compiled.as_text()) / leaf.size
        table[name] = {
            "Least possible": least,
            "Moved": moved,
            "Beyond the least": moved - least,
            "Temporaries": compiled.memory_analysis().temp_size_in_bytes / leaf.size,
        }
        # The blocks' scales take a kernel of their own, which reads the gradient and both moments.
        limit = 4.3 if "int8" in option else 0.01
        at_most(table[name], {"Beyond the least": limit, "Temporaries": 0.07})
    return table


def gpu_deep(trees: Trees, compiler: Compiler) -> Table:
    """H100 compiler: clip + AdamW on 1,012 small leaves"""
    optimizers = {
        "Optax": clipped_adamw(optax),
        "gradtx, packed": gradtx.chain(gradtx.packed(), clipped_adamw(gradtx)),
    }
    table = _on_h100(optimizers, trees["deep"], compiler)
    at_most(table["gradtx, packed"], {"Kernels": table["Optax"]["Kernels"] // 2})
    return table


def _h100() -> Any:
    return get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]


def _on_h100(optimizers: Mapping[str, Any], shapes: PyTree, compiler: Compiler) -> Table:
    device, table = _h100(), {}
    for name, tx in optimizers.items():
        compiled = compiler.on_device(name, tx, shapes, device, **_NO_TUNING)
        text = compiled.as_text()
        waits = [f"{count} {kind}" for kind, count in host_waits(text).items()]
        table[name] = {
            "Kernels": kernels(text),
            "Temporaries, MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
            "The host waits for": ", ".join(waits) or "nothing",
        }
    return table


def pod(trees: Trees, compiler: Compiler) -> Table:
    """TPU v5e compiler: GB a chip for 7B in bfloat16, layers stacked, on 8 (data) x 8 (model)"""
    devices = np.reshape(get_topology_desc("v5e:8x8", "tpu").devices, (8, 8))
    # On Auto axes, `fused` cannot know the shardings, and leaves the work to XLA.
    mesh = Mesh(devices, ("data", "model"), axis_types=(AxisType.Explicit,) * 2)

    def split(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = jax.P(*[None] * (x.ndim - 1), "model") if x.ndim > 1 else jax.P()
        return x.update(sharding=NamedSharding(mesh, spec))

    def per_chip(tree: PyTree) -> float:
        local = jax.tree.map(lambda x: x.update(shape=x.sharding.shard_shape(x.shape)), tree)
        return workloads.nbytes(local) / 1e9

    shapes = workloads.with_dtype(workloads.scanned(trees["gpt7b"]), jnp.bfloat16)
    params, table = jax.tree.map(split, shapes), {}
    chains = {x: PRECISION_OPTIONS[x][1] for x in ("master 32", "master 24, int8 state")}
    chains |= {f"{option}, fused": (gradtx.fused(), *stages) for option, stages in chains.items()}
    for option, stages in chains.items():
        tx = gradtx.chain(*stages, clipped_adamw(gradtx))
        for suffix, axis in (("", None), (", ZeRO-1", "data")):
            state = jax.tree.map(
                lambda x, sharding: x.update(sharding=sharding),
                jax.eval_shape(tx.init, shapes),
                gradtx.state_shardings(tx, params, shard_over=axis),
            )
            name = f"gradtx, {option}{suffix}"
            memory = compiler.compile(name, through_step(tx), params, state).memory_analysis()
            fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
            table[name] = {
                "Weights and gradients": 2 * per_chip(params),
                "State": per_chip(state),
                "Temporaries": memory.temp_size_in_bytes / 1e9,
                "In all": (memory.argument_size_in_bytes + fresh + memory.temp_size_in_bytes) / 1e9,
            }
    at_most(table["gradtx, master 24, int8 state, fused"], {"In all": 7.5})
    return table


SECTIONS = {
    section.__name__: section for section in (tpu, tpu_fused, gpu, gpu_bytes, gpu_deep, pod)
}
PARTS = {name: section.__doc__ for name, section in SECTIONS.items()}


def run(
    parts: list[str],
    hlo: bool = False,
    report: bool = False,
    tiny: bool = False,
    out: Path = results.OUT,
) -> None:
    def measure(name: str) -> tuple[str, Table]:
        trees = workloads.TINY_TREES if tiny else workloads.TREES
        title = f"{PARTS[name]} ({'toy trees, ' * tiny}JAX {jax.__version__})"
        return title, SECTIONS[name](trees, Compiler(out / "hlo" / name if hlo else None))

    print("Compiler figures. Nothing ran on an accelerator, and none of these is a timing.\n")
    print_sections(out / f"accelerators{'_tiny' * tiny}.json", parts or PARTS, measure, report)

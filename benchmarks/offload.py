"""Compiles a step with `offload_state` for a TPU v5e and an H100, and counts the device's memory.

It needs what the benchmark `accelerators` needs. These are compiler figures, and nothing runs.
"""

# First, since it sets the environment that JAX and libtpu read when they are imported.
from benchmarks.accelerators import H100, Compiler  # isort: skip

from pathlib import Path
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AbstractMesh, Mesh, NamedSharding

import gradtx
from benchmarks import results, workloads
from benchmarks.harness import through_step
from benchmarks.sections import Table, at_most, print_sections
from benchmarks.workloads import PyTree

MODEL = workloads.gpt(24, 1024, 16384, 256)  # 292 leaves, 319M parameters
BAR = 10.5
ON_DEVICE = "On the device"


def tpu(shapes: PyTree, compiler: Compiler) -> Table:
    """TPU v5e compiler: arguments and temporaries of AdamW in float32, in bytes a parameter"""
    return _table(shapes, compiler, get_topology_desc("v5e:2x2", "tpu").devices[0], {})


def gpu(shapes: PyTree, compiler: Compiler) -> Table:
    """H100 compiler: arguments and temporaries of AdamW in float32, in bytes a parameter"""
    device = get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]
    return _table(shapes, compiler, device, {"xla_gpu_autotune_level": "0"})


def _table(shapes: PyTree, compiler: Compiler, device: Any, options: dict[str, str]) -> Table:
    adamw, table = gradtx.adamw(1e-3), {}
    offloaded = gradtx.chain(gradtx.offload_state(), adamw)
    for layers, tree in (("unstacked", shapes), ("stacked", workloads.scanned(shapes))):
        for name, tx in (("AdamW", adamw), ("offload_state, AdamW", offloaded)):
            title = f"{name}, layers {layers}"
            step = compiler.compile(title, through_step(tx), *placed(tx, tree, device), options)
            table[title] = bytes_a_parameter(step, tree)
            if tx is offloaded:
                at_most(table[title], {ON_DEVICE: BAR})
    return table


def placed(tx: gradtx.Transform, shapes: PyTree, device: Any) -> tuple[PyTree, PyTree]:
    """Abstract parameters and state for one device."""

    def on(mesh: Any) -> PyTree:
        return jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, jax.P())), shapes)

    # A GPU that is only compiled for drops a sharding's memory kind. An abstract mesh keeps it.
    shardings = gradtx.state_shardings(tx, on(AbstractMesh((1,), ("device",))))
    state = jax.tree.map(
        lambda x, sharding: x.update(sharding=sharding), jax.eval_shape(tx.init, shapes), shardings
    )
    return on(Mesh([device], ("device",))), state


def bytes_a_parameter(compiled: Any, shapes: PyTree) -> dict[str, Any]:
    memory, size = compiled.memory_analysis(), workloads.size(shapes)
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "Arguments": memory.argument_size_in_bytes / size,
        "Temporaries": memory.temp_size_in_bytes / size,
        ON_DEVICE: (memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh) / size,
        "On the host": (memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes) / size,
    }


SECTIONS = {section.__name__: section for section in (tpu, gpu)}
PARTS = {name: section.__doc__ for name, section in SECTIONS.items()}


def run(parts: list[str], hlo: bool = False, report: bool = False, out: Path = results.OUT) -> None:
    def measure(name: str) -> tuple[str, Table]:
        compiler = Compiler(out / "hlo" / f"offload_{name}" if hlo else None)
        title = f"{PARTS[name]} (319M parameters, JAX {jax.__version__})"
        return title, SECTIONS[name](MODEL, compiler)

    print_sections(out / "offload.json", parts or PARTS, measure, report)

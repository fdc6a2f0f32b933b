"""The bytes that a compiler gives a whole train step, for each way of calling an optimizer."""

# This import goes before JAX's: it selects the CPU.

from benchmarks.accelerators import H100  # isort: skip

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AbstractMesh, Mesh, NamedSharding, SingleDeviceSharding

import gradtx
from benchmarks import llama, workloads
from benchmarks.recipes import WINDOW
from benchmarks.transformer import compiled_bytes
from benchmarks.workloads import PyTree

# Takes the parameters, the state and tokens. Returns the parameters, the state and the loss, in
# which order `jit` pairs each donated array with its own result.
TrainStep = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree, jax.Array]]


def by_update(tx: Any, apply_updates: Callable[..., PyTree] = gradtx.apply_updates) -> TrainStep:
    def step(params: PyTree, state: PyTree, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(llama.loss)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return apply_updates(params, updates), state, value

    return step


def by_step(tx: Any) -> TrainStep:
    def step(params: PyTree, state: PyTree, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(llama.loss)(params, tokens)
        return *tx.step(grads, state, params), value

    return step


def by_value_and_step(tx: Any) -> TrainStep:
    def step(params: PyTree, state: PyTree, tokens: jax.Array) -> Any:
        value, params, state = gradtx.value_and_step(llama.loss, tx)(params, state, tokens)
        return params, state, value

    return step


def over_window(step: TrainStep) -> TrainStep:
    """A scan over the micro-batches of one window, which are the tokens rolled by one each."""

    def micro_step(carry: PyTree, tokens: jax.Array) -> Any:
        params, state, value = step(*carry, tokens)
        return (params, state), value

    def window(params: PyTree, state: PyTree, tokens: jax.Array) -> Any:
        batches = jnp.stack([jnp.roll(tokens, i, axis=1) for i in range(WINDOW)])
        (params, state), values = jax.lax.scan(micro_step, (params, state), batches)
        return params, state, values.mean()

    return window


def state_of(tx: Any, params: PyTree) -> PyTree:
    """The abstract state, with each array in its kind of memory."""
    state = jax.eval_shape(tx.init, params)
    if not isinstance(tx, gradtx.Transform):
        return state
    anywhere = NamedSharding(AbstractMesh((1,), ("device",)), jax.P())
    shardings = gradtx.state_shardings(
        tx, jax.tree.map(lambda x: x.update(sharding=anywhere), params)
    )
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, shardings)


class Target(NamedTuple):
    """A model, and what to compile its step for."""

    platform: str
    """"cpu" or "h100"."""
    model: llama.Llama
    scanned: bool = True
    on_mesh: bool = False
    """Whether to cut each matrix in four over 2 x 2 Auto axes, and the batch in two."""

    @property
    def mesh(self) -> Mesh:
        side = 2 if self.on_mesh else 1
        devices = jax.devices("cpu")
        if self.platform == "h100":
            layout = f"1x1x{side * side}"
            devices = get_topology_desc("h100", "cuda", target_config=H100, topology=layout).devices
        return Mesh(np.reshape(devices[: side * side], (side, side)), ("data", "model"))

    def compile(self, step: TrainStep, tx: Any, dtype: Any = jnp.float32) -> Any:
        mesh, params = self.mesh, self.model.shapes(dtype, self.scanned)
        state = state_of(tx, params)
        on_host = any(_memory_kind(x) == "pinned_host" for x in jax.tree.leaves(state))

        def place(x: jax.ShapeDtypeStruct, spec: jax.P | None = None) -> jax.ShapeDtypeStruct:
            if not (self.on_mesh or on_host):
                return x.update(sharding=SingleDeviceSharding(mesh.devices.item()))
            # A GPU that is only compiled for drops a sharding's memory kind. An abstract mesh
            # keeps it.
            own = mesh.abstract_mesh if _memory_kind(x) == "pinned_host" else mesh
            spec = self._spec(x) if spec is None else spec
            return x.update(sharding=NamedSharding(own, spec, memory_kind=_memory_kind(x)))

        params, state = jax.tree.map(place, (params, state))
        batch = mesh.shape["data"], self.model.context + 1
        tokens = place(jax.ShapeDtypeStruct(batch, np.int32), jax.P("data"))
        shardings = *jax.tree.map(lambda x: x.sharding, (params, state)), None
        jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings, keep_unused=True)
        options = {} if self.platform == "cpu" else {"xla_gpu_autotune_level": "0"}
        return jitted.lower(params, state, tokens).compile(options)

    def bytes_a_parameter(self, step: TrainStep, tx: Any, dtype: Any = jnp.float32) -> float:
        """The step's arguments and temporaries on all devices together, without the host's."""
        total = compiled_bytes(self.compile(step, tx, dtype)) * self.mesh.size
        return total / workloads.size(self.model.shapes())

    def _spec(self, x: jax.ShapeDtypeStruct) -> jax.P:
        is_matrix = x.ndim >= 2 and x.shape[-2] > self.model.layers
        return jax.P(*[None] * (x.ndim - 2), "data", "model") if is_matrix else jax.P()


def _memory_kind(x: jax.ShapeDtypeStruct) -> str | None:
    return getattr(x.sharding, "memory_kind", None)

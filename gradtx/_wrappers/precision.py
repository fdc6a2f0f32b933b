"""Letting half-precision parameters take steps that are smaller than their own rounding."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core import numerics, rounding
from gradtx._core.arguments import CountOrZero, OneOf
from gradtx._core.flow import Flow, Leaf
from gradtx._core.program import Inner, Node, States
from gradtx._core.slots import Slot, SlotPlan, SlotTree, Store
from gradtx._core.transform import Transform, Wrapper, refuse
from gradtx._core.values import constructor

# A slot for each dtype, so that the state records which one a remainder completes.
RESIDUALS = {jnp.dtype(name): f"{name}_residual" for name in ("bfloat16", "float16")}


class Rounder(Wrapper):
    """Takes over the rounding of half-precision parameters from `apply_updates`."""

    counted = True

    def check(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        message = "it decides how parameters are rounded, and so does {}. Keep one of them."
        refuse(after, lambda stage: isinstance(stage, Rounder), message)


class MasterWeights(Rounder):
    """Keeps what each parameter lacks of its float32 value, so an edited parameter stays edited."""

    bits: int

    @property
    def _slot(self) -> Slot:
        return Slot(exact=True, dtype="int8" if self.bits == 24 else None)

    def plan(self, flow: Flow) -> States:
        def of(dtype: Any) -> Flow:
            return flow.holding(x for x in flow.leaves if x.layout.dtype == dtype).replace(
                pending=()
            )

        return {name: SlotPlan.of(self._slot, of(dtype)) for dtype, name in RESIDUALS.items()}

    def master(self, param: jax.Array, residual: jax.Array) -> jax.Array:
        """The float32 value of a parameter, given its stored residual."""
        wide, residual = param.astype(jnp.float32), residual.astype(jnp.float32)
        return wide + (residual * _unit(wide, param.dtype) if self.bits == 24 else residual)

    def residual(self, master: jax.Array, reached: jax.Array, dtype: Any, noise: Any) -> jax.Array:
        """What to store for a parameter of `dtype` that has the float32 value `reached`."""
        if self.bits == 32:
            return master - reached
        dither = 0.5 if noise is None else (noise >> 8).astype(jnp.float32) * 2.0**-24
        return jnp.clip(jnp.floor((master - reached) / _unit(reached, dtype) + dither), -128, 127)

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        flow.require_params()
        trees, masters = (
            {dtype: SlotTree(name, state, flow) for dtype, name in RESIDUALS.items()},
            [],
        )
        for leaf in flow.leaves:
            if _is_half(leaf):
                store = self._store(leaf)
                residual = store.read(trees[leaf.layout.dtype].get(leaf, store), leaf)
                leaf = leaf._replace(param=self.master(leaf.param, residual))
            masters.append(leaf)
        updates, leaves = inner(flow.replace(leaves=tuple(masters), may_apply=False)), []
        for leaf, update in zip(flow.leaves, updates, strict=True):
            if _is_half(leaf) and not update.rests:
                leaves.append(self._settle(leaf, update, trees[leaf.layout.dtype], state["count"]))
            else:
                leaves.append(update._replace(param=leaf.param))
        return leaves, state | {tree.name: tree.close() for tree in trees.values()}

    def _settle(self, leaf: Leaf, update: Leaf, residuals: SlotTree, count: jax.Array) -> Leaf:
        flow, store, dtype = residuals.flow, self._store(leaf), leaf.layout.dtype
        master, moves = update.param + update.value, numerics.both(flow.live, update.value != 0)
        leaf, reached = _land(leaf, rounding.nearest(master, dtype), moves, flow)
        noise = rounding.even_noise(leaf, flow.salt(leaf, self.name), count)
        stored = residuals.get(leaf, store)
        residual = self.residual(master, reached, dtype, noise)
        residual = numerics.select(moves, residual, store.read(stored, leaf))
        residuals.set(leaf, store.write(stored, leaf, residual))
        return leaf

    def _store(self, leaf: Leaf) -> Store:
        store = self._slot.store(leaf.layout, None)
        assert store
        return store


class StochasticRounding(Rounder):
    seed: Any

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        flow.require_params()
        leaves = []
        for leaf in inner(flow.replace(may_apply=False)):
            if _is_half(leaf) and not leaf.rests:
                salt = flow.salt(leaf, self.name) ^ rounding.scramble(jnp.uint32(self.seed))
                noise = rounding.white_noise(leaf, salt, state["count"])
                exact = leaf.param.astype(jnp.float32) + leaf.value
                target = rounding.round_stochastically(exact, leaf.layout.dtype, noise)
                leaf, _ = _land(leaf, target.astype(jnp.float32), flow.live, flow)
            leaves.append(leaf)
        return leaves, state


def _is_half(leaf: Leaf) -> bool:
    return leaf.layout.dtype in RESIDUALS


def _land(leaf: Leaf, target: jax.Array, moves: Any, flow: Flow) -> tuple[Leaf, jax.Array]:
    """The leaf on its way to `target`, a value of its dtype, and the value that it will reach."""
    dtype, param = leaf.layout.dtype, leaf.param.astype(jnp.float32)
    if flow.may_apply:
        result = numerics.select(moves, target, param).astype(dtype)
        return leaf.holding(None)._replace(result=result), target
    # The caller adds in half precision, and misses the target if the difference had to be rounded.
    update = jnp.where(target == param, -0.0, rounding.nearest(target - param, dtype))
    return leaf.holding(update).only(moves), rounding.nearest(param + update, dtype)


def _unit(x: jax.Array, dtype: Any) -> jax.Array:
    """A 256th of the spacing of `dtype` at `x`."""
    info = jnp.finfo(dtype)
    exponent = (lax.bitcast_convert_type(x, jnp.int32) >> 23) & 0xFF
    exponent = jnp.maximum(jnp.maximum(exponent, info.minexp + 127) - info.nmant - 8, 1)
    return lax.bitcast_convert_type(exponent << 23, jnp.float32)


@constructor
def master_weights(bits: Annotated[int, OneOf(32, 24)] = 32) -> Transform:
    """Trains float16 and bfloat16 parameters as if they were float32 ones.

    The state holds what rounding took from each of them, and `master_params` reads the sum.
    Float32 leaves cost nothing.

    Args:
        bits: 32 keeps the remainder as a float32. 24 keeps it in one byte.

    Example:
        >>> tx = gradtx.chain(gradtx.master_weights(), gradtx.sgd(1e-3))
        >>> w = jnp.ones((), jnp.bfloat16)
        >>> w, state = tx.step(jnp.ones_like(w), tx.init(w), w)
        >>> print(w, gradtx.master_params(tx, state, w))
        1 0.999
    """
    return MasterWeights(bits)


@constructor
def stochastic_rounding(seed: CountOrZero = 0) -> Transform:
    """Rounds new half-precision parameters up or down at random, so as to be right on average.

    It keeps no state but a count. The noise is a function of `seed`, that count and the element's
    place, so a resumed run repeats it and all replicas agree.
    """
    return StochasticRounding(seed)

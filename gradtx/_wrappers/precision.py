"""Letting half-precision parameters take steps that are smaller than their own rounding."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core import numerics, rounding
from gradtx._core.arguments import CountOrZero, OneOf
from gradtx._core.confinement import after, confined, is_large, turn
from gradtx._core.errors import warn
from gradtx._core.flow import Flow, Leaf
from gradtx._core.program import Inner, Node, Program, States
from gradtx._core.rows import take
from gradtx._core.slots import Slot, SlotPlan, SlotTree, Store
from gradtx._core.transform import Transform, Wrapper, refuse
from gradtx._core.values import constructor
from gradtx._transforms.constraints import reshapes_update

# A slot for each dtype, so that the state records which one a remainder completes.
RESIDUALS = {jnp.dtype(name): f"{name}_residual" for name in ("bfloat16", "float16")}


class Rounder(Wrapper):
    """Takes over the rounding of half-precision parameters from `apply_updates`."""

    counted = True
    _rounds_params = True

    def check(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        message = "it decides how parameters are rounded, and so does {}. Keep one of them."
        refuse(after, lambda stage: isinstance(stage, Rounder), message)

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return flow.replace(is_rounded=True, may_apply=False)

    def check_beyond(self, later: Sequence[Node]) -> None:
        message = "{} would change the update after it is rounded. Put this stage before the group."
        refuse(later, reshapes_update, message)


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

        narrower = [x for x in flow.leaves if _is_narrow(x) and not _is_half(x)]
        if narrower:
            warn(
                f"master_weights serves float16 and bfloat16, but {flow.path(narrower[0])!r} is "
                f"{narrower[0].layout.dtype}, so its small steps will be rounded away. Train it "
                "with stochastic_rounding, or `freeze` it."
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
        return jnp.clip(jnp.round((master - reached) / _unit(reached, dtype)), -128, 127)

    def _moved(self, leaf: Leaf, old: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The master weight after the update, on the residual's grid, and its parameter."""
        dtype, param = leaf.layout.dtype, leaf.param.astype(jnp.float32)
        exact = self.master(leaf.param, old) + leaf.value
        nearest = rounding.nearest(exact, dtype)
        if self.bits == 32:
            return exact, nearest
        # The small terms are summed apart from the parameter, whose size would round them away.
        offset = (param - nearest) + old.astype(jnp.float32) * _unit(param, dtype) + leaf.value
        unit = _unit(nearest, dtype)
        below = jnp.floor(offset / unit)
        dither = (noise >> 8).astype(jnp.float32) * 2.0**-24
        units = jnp.where(offset / unit - below > dither, below + 1, below)
        # A byte holds -128 but not 128, so half a spacing upward carries into the parameter.
        return nearest + units * unit, jnp.where(units > 127, nearest + 256 * unit, nearest)

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        flow.require_params()
        trees = {dtype: SlotTree(name, state, flow) for dtype, name in RESIDUALS.items()}
        masters = []
        for leaf in flow.leaves:
            if _is_half(leaf):
                store = self._store(leaf)
                residual = take(trees[leaf.layout.dtype].get(leaf, store), leaf.rows)
                leaf = leaf._replace(param=self.master(leaf.param, residual))
            masters.append(leaf)
        updates = inner(self.arrange(flow, inner.program).replace(leaves=tuple(masters)))
        pairs = zip(flow.leaves, updates, strict=True)
        done = {leaf.members: update._replace(param=leaf.param) for leaf, update in pairs}
        count, previous = state["count"], None
        for leaf in sorted(filter(_is_half, flow.leaves), key=turn):
            update = done[leaf.members]
            if update.rests:
                continue
            store, residuals = self._store(leaf), trees[leaf.layout.dtype]
            stored = residuals.get(leaf, store)
            if is_large(update):
                update = update.holding(after(previous, update, count).value)
                settle = functools.partial(self._settle, update, stored, flow, count)
                output, residual = confined(settle, (leaf.param, stored), count)
                previous = residual
            else:
                output, residual = self._settle(update, take(stored, leaf.rows), flow, count)
            residuals.set(leaf, store.write(stored, leaf, residual))
            done[leaf.members] = update.ending_in(output, flow.may_apply)
        return list(done.values()), state | {tree.name: tree.close() for tree in trees.values()}

    def _settle(self, leaf: Leaf, old: jax.Array, flow: Flow, count: jax.Array) -> tuple[Any, Any]:
        """The half-precision update or new parameter, and the new residual."""
        dtype, moves = leaf.layout.dtype, numerics.both(flow.live, leaf.value != 0)
        noise = rounding.even_noise(leaf, flow.salt(leaf, self.name), count)
        master, target = self._moved(leaf, old, noise)
        output, reached = _land(leaf, target, moves, flow)
        residual = self.residual(master, reached, dtype, None).astype(old.dtype)
        return output, numerics.select(moves, residual, old)

    def _store(self, leaf: Leaf) -> Store:
        store = self._slot.store(leaf.layout, None)
        assert store
        return store


class StochasticRounding(Rounder):
    seed: Any

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        flow.require_params()
        leaves = []
        for leaf in inner(self.arrange(flow, inner.program)):
            if _is_narrow(leaf) and not leaf.rests:
                salt = flow.salt(leaf, self.name) ^ rounding.scramble(jnp.uint32(self.seed))
                noise = rounding.white_noise(leaf, salt, state["count"])
                exact = leaf.param.astype(jnp.float32) + leaf.value
                target = rounding.round_stochastically(exact, leaf.layout.dtype, noise)
                output, _ = _land(leaf, target.astype(jnp.float32), flow.live, flow)
                leaf = leaf.ending_in(output, flow.may_apply)
            leaves.append(leaf)
        return leaves, state


def _is_half(leaf: Leaf) -> bool:
    return leaf.layout.dtype in RESIDUALS


def _is_narrow(leaf: Leaf) -> bool:
    return leaf.layout.dtype != leaf.layout.wide


def _land(leaf: Leaf, target: jax.Array, moves: Any, flow: Flow) -> tuple[jax.Array, jax.Array]:
    """The new parameter, or the update that leads towards `target`, and the value it reaches."""
    dtype, param = leaf.layout.dtype, leaf.param.astype(jnp.float32)
    if flow.may_apply:
        return numerics.select(moves, target, param).astype(dtype), target
    # The caller adds in half precision, and misses the target if the difference had to be rounded.
    update = rounding.nearest(target - param, dtype)
    output = jnp.where(numerics.both(moves, target != param), update, -0.0).astype(dtype)  # type: ignore[arg-type]
    return output, rounding.nearest(param + update, dtype)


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

    Examples:
        >>> tx = gradtx.chain(gradtx.master_weights(), gradtx.sgd(1e-3))
        >>> w = jnp.ones((), jnp.bfloat16)
        >>> w, state = tx.step(jnp.ones_like(w), tx.init(w), w)
        >>> print(w, gradtx.master_params(tx, state, w))
        1 0.999
    """
    return MasterWeights(bits)


@constructor
def stochastic_rounding(seed: CountOrZero = 0) -> Transform:
    """Rounds new 16-bit and 8-bit parameters up or down at random, so as to be right on average.

    It keeps no state but a count. The noise is a function of `seed`, that count and the element's
    place, so a resumed run repeats it and all replicas agree.
    """
    return StochasticRounding(seed)

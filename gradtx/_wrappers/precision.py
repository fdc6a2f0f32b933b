"""Letting narrow parameters take steps that are smaller than their own rounding."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from gradtx._backends import hints
from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Node, States
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform, Wrapper, refuse, refuse_trait, reshapes_update
from gradtx._spec import numerics
from gradtx._spec.arguments import CountOrZero, OneOf
from gradtx._spec.errors import called_from, warn
from gradtx._spec.values import constructor
from gradtx._storage import rounding
from gradtx._storage.leaf import Holds, Leaf, Operation, still_outside
from gradtx._storage.noise import even_noise, scramble, white_noise
from gradtx._storage.residuals import ByteResidual, Residual, WideResidual
from gradtx._storage.slots import SlotTree, put, take

# A slot for each dtype, so that the state records which one a remainder completes.
RESIDUALS = {jnp.dtype(name): f"{name}_residual" for name in ("bfloat16", "float16")}


class Rounder(Wrapper):
    """Takes over the rounding of narrow parameters from `apply_updates`."""

    counted = True
    _traits = Trait.ROUNDS_PARAMS

    def check(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        message = "it decides how parameters are rounded, and so does {}. Keep one of them."
        refuse_trait(after, Trait.ROUNDS_PARAMS, message)

    def check_beyond(self, later: Sequence[Node]) -> None:
        message = "{} would change the update after it is rounded. Put this stage before the group."
        refuse(later, reshapes_update, message)

    def _check_call(self, flow: Flow, inner: Inner) -> None:
        flow.require_params()
        if not inner.program.nodes and called_from("optax") and any(map(_is_narrow, flow.leaves)):
            warn(
                f"{flow.title} stands alone in an Optax chain, where it cannot control the other "
                "stages, and works only if it comes last. Put it before the optimizer in a "
                "`gradtx.chain`."
            )


class MasterWeights(Rounder):
    """Keeps what each parameter lacks of its float32 value, so an edited parameter stays edited."""

    bits: int

    @property
    def residual(self) -> Residual:
        return WideResidual() if self.bits == 32 else ByteResidual()

    def plan(self, flow: Flow) -> States:
        narrower = [x for x in flow.leaves if _is_narrow(x) and x.layout.dtype not in RESIDUALS]
        if narrower:
            warn(
                f"master_weights serves float16 and bfloat16, but {flow.path(narrower[0])!r} is "
                f"{narrower[0].layout.dtype}, so its small steps will be rounded away. Train it "
                "with stochastic_rounding, or `freeze` it."
            )
        plans, flow = {}, flow.replace(unreduced_axes=())
        for dtype, name in RESIDUALS.items():
            own = flow.with_leaves(leaf for leaf in flow.leaves if leaf.layout.dtype == dtype)
            plans[name] = own.slot_plan(self.residual.slot)
        return plans

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        self._check_call(flow, inner)
        trees = {dtype: SlotTree(name, state, flow.tree) for dtype, name in RESIDUALS.items()}
        residual, holds = self.residual, _holds(flow)

        def stored(leaf: Leaf) -> Any:
            return trees[leaf.layout.dtype].get(leaf, residual.store(leaf.layout))

        def with_master(leaf: Leaf) -> Leaf:
            if leaf.layout.dtype not in RESIDUALS:
                return leaf
            return leaf._replace(refine=Partial(residual, take(stored(leaf), leaf.rows)))

        leaves, operation = [], _Settle(residual, flow.may_apply)
        for leaf in inner(flow.replace(leaves=tuple(map(with_master, flow.leaves)))):
            leaf = leaf._replace(refine=None)
            if leaf.active and leaf.layout.dtype in RESIDUALS:
                tree = trees[leaf.layout.dtype]
                inputs = flow.salt(leaf, self.name), state["count"], flow.take_step
                leaf = leaf.defer(operation, inputs, {tree.name: stored(leaf)}, holds)
                tree.written_by(leaf)
            leaves.append(leaf)
        return leaves, state | {tree.name: tree for tree in trees.values()}


class _Settle(Operation):
    """Splits the master weight after the update into a parameter and a residual again."""

    residual: Residual
    applies: bool

    def __call__(self, leaf: Leaf, stored: dict[str, Any], inputs: Any) -> tuple[Any, Any]:
        salt, count, take_step = inputs
        ((name, whole),) = stored.items()
        old, update = take(whole, leaf.rows), leaf.value
        master = self.residual.moved(old, leaf.param, update, even_noise(leaf, salt, count))
        # Both results come from this one array. From two sums that differed in the last bit, a tie
        # between two parameters could go both ways, and the master weight would jump by a spacing.
        # As in an update, minus zero stands for no change.
        master = hints.gradtx_computed_once(
            still_outside(master, numerics.both(take_step, update != 0))
        )
        moves = (master != 0) | ~jnp.signbit(master)
        target = self.residual.parameter(master, leaf.layout.dtype)
        output, reached = _land(leaf, target, moves, self.applies)
        new = self.residual.encode(master, reached, leaf.layout.dtype).astype(old.dtype)
        return output, {name: put(whole, leaf.rows, numerics.select(moves, new, old))}


class StochasticRounding(Rounder):
    seed: Any

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        self._check_call(flow, inner)
        leaves, operation = [], _RoundAtRandom(flow.may_apply)
        shared = scramble(jnp.uint32(self.seed)), state["count"], flow.take_step
        for leaf in inner(flow):
            if leaf.active and _is_narrow(leaf):
                inputs = flow.salt(leaf, self.name), *shared
                leaf = leaf.defer(operation, inputs, holds=_holds(flow))
            leaves.append(leaf)
        return leaves, state


class _RoundAtRandom(Operation):
    applies: bool

    def __call__(self, leaf: Leaf, stored: dict[str, Any], inputs: Any) -> tuple[Any, Any]:
        salt, seed, count, take_step = inputs
        noise = white_noise(leaf, salt ^ seed, count)
        target = rounding.round_stochastically(
            leaf.wide_param + leaf.value, leaf.layout.dtype, noise
        )
        return _land(leaf, target, take_step, self.applies)[0], {}


def _is_narrow(leaf: Leaf) -> bool:
    return leaf.layout.dtype != leaf.layout.wide


def _holds(flow: Flow) -> Holds:
    return Holds.APPLIED if flow.may_apply else Holds.UPDATE


def _land(leaf: Leaf, target: jax.Array, moves: Any, applies: bool) -> tuple[jax.Array, jax.Array]:
    """The new parameter, or the update that leads towards `target`, and the value it reaches."""
    dtype, param = leaf.layout.dtype, leaf.wide_param
    if applies:
        return numerics.select(moves, target.astype(dtype), leaf.param), target
    target = target.astype(param.dtype)
    # The caller adds in half precision, and misses the target if the difference had to be rounded.
    update = rounding.nearest(target - param, dtype)
    output = still_outside(update, numerics.both(moves, target != param)).astype(dtype)
    return output, rounding.nearest(param + update, dtype)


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

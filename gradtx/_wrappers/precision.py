"""Letting narrow parameters take steps that are smaller than their own rounding."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from gradtx._backends import hints, tiles
from gradtx._chain.flow import Flow
from gradtx._chain.order import Place, may_step
from gradtx._chain.program import Inner, State, States
from gradtx._chain.stage import NOTHING_TO_CONTROL, Wrapper, refuse
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import CountOrZero, OneOf
from gradtx._spec.errors import Misuse
from gradtx._spec.values import constructor
from gradtx._storage import rounding
from gradtx._storage.leaf import Arrays, Holds, Leaf, Operation, mask_update
from gradtx._storage.noise import even_noise, seed_of
from gradtx._storage.param_rounding import Rounding, param_key, update_towards
from gradtx._storage.residuals import RESIDUALS, ByteResidual, Residual, WideResidual
from gradtx._storage.slots import SlotTree, put, take

TWO_ROUNDERS = "it decides how parameters are rounded, and so does {}. Keep one of them."


class Rounder(Wrapper):
    """Changes how narrow parameters are rounded after a step."""

    _traits = Trait.ROUNDS_PARAMS

    def check_order(self, place: Place) -> None:
        refuse(place.after, lambda stage: isinstance(stage, Rounder), TWO_ROUNDERS)
        if not may_step([*place.before, *place.after]):
            raise Misuse(NOTHING_TO_CONTROL)

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        flow.require_params()
        return inner(flow), state


class RoundToNearest(Rounder):
    stateless = True
    reads_updates = False

    def rounding(self, dtype: np.dtype, state: State, default: Rounding) -> Rounding | None:
        return Rounding(is_stochastic=False)


class StochasticRounding(Rounder):
    seed: Any

    counted = True
    reads_updates = False

    def rounding(self, dtype: np.dtype, state: State, default: Rounding) -> Rounding | None:
        return Rounding(True, param_key(self.seed, jnp.asarray(state["count"])))


class MasterWeights(Rounder):
    """Keeps what each parameter lacks of its float32 value, so an edited parameter stays edited."""

    bits: int

    counted = True

    @property
    def residual(self) -> Residual:
        return WideResidual() if self.bits == 32 else ByteResidual()

    def rounding(self, dtype: np.dtype, state: State, default: Rounding) -> Rounding | None:
        return None if dtype in RESIDUALS else default

    def plan(self, flow: Flow) -> States:
        # Orbax converts dtypes without a word, but it refuses a state that has other entries.
        plans: States = {} if self.bits == 32 else {"bits": np.int32(self.bits)}
        for dtype, name in RESIDUALS.items():
            own = flow.with_leaves(leaf for leaf in flow.leaves if leaf.layout.dtype == dtype)
            plans[name] = own.slot_plan(self.residual.slot)._replace(per_replica=())
        return plans

    def slot_units(self, route: Hashable) -> None:
        return None

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        flow.require_params()
        trees = {dtype: SlotTree(name, state, flow.tree) for dtype, name in RESIDUALS.items()}
        residual, holds = self.residual, Holds.APPLIED if flow.may_apply else Holds.UPDATE

        def stored(leaf: Leaf) -> Any:
            return trees[leaf.layout.dtype].get(leaf, residual.store(leaf.layout))

        def with_master(leaf: Leaf) -> Leaf:
            if leaf.layout.dtype not in RESIDUALS:
                return leaf
            return leaf._replace(to_master_weight=Partial(residual, take(stored(leaf), leaf.rows)))

        leaves, operation = [], SplitMaster(residual, flow.may_apply)
        for leaf in inner(flow.replace(leaves=tuple(map(with_master, flow.leaves)))):
            leaf = leaf._replace(to_master_weight=None)
            if leaf.active and leaf.layout.dtype in RESIDUALS:
                tree = trees[leaf.layout.dtype]
                inputs = flow.salt(leaf), state["count"], flow.take_step
                leaf = leaf.defer(operation, inputs, {tree.name: stored(leaf)}, holds)
                tree.written_by(leaf)
            leaves.append(leaf)
        return leaves, state | {tree.name: tree for tree in trees.values()}


class SplitMaster(Operation):
    """Splits the master weight after the update into a parameter and a residual again."""

    residual: Residual
    applies: bool

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: Any) -> tuple[jax.Array, Arrays]:
        salt, count, take_step = inputs
        ((name, whole),) = stored.items()
        old, update = take(whole, leaf.rows), leaf.value
        noise = even_noise(leaf, salt, seed_of("residual"), count)
        master = self.residual.moved(old, leaf.param, update, noise)
        # Both results come from this one array. From two sums that differed in the last bit, a tie
        # between two parameters could go both ways, and the master weight would jump by a spacing.
        # As in an update, minus zero stands for no change.
        master = hints.gradtx_computed_once(
            mask_update(master, numerics.both(take_step, update != 0))
        )
        moves = (master != 0) | ~jnp.signbit(master)
        dtype, param = leaf.layout.dtype, leaf.wide_param
        reached = self.residual.parameter(master, dtype)
        if self.applies:
            output = jnp.where(moves, tiles.gradtx_exact_cast(reached, dtype), leaf.param)
            new = self.residual.encode(master, reached, dtype)
        else:
            # The caller adds in half precision, and misses if the difference had to be rounded.
            towards = update_towards(reached, param, moves, dtype)
            output, reached = towards.astype(dtype), rounding.nearest(param + towards, dtype)
            new = self.residual.encode_missed(master, reached, dtype)
        kept = numerics.select(moves, new.astype(old.dtype), old)
        return output, {name: put(whole, leaf.rows, kept)}


@constructor
def master_weights(bits: Annotated[int, OneOf(32, 24)] = 32) -> Transform:
    """Trains float16 and bfloat16 parameters as if they were float32 ones.

    The state holds what rounding took from each of them, and `master_params` reads the sum.
    Float32 leaves cost nothing, and float8 ones are rounded stochastically as without it.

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
    """Chooses the seed by which new half-precision parameters are rounded up or down at random.

    They are rounded so by default, with the seed 0. The noise is a function of the seed, the step
    and the element's place, so a resumed run repeats it and all replicas agree. With this stage,
    `update` also rounds for a foreign optimizer without slots, which it cannot tell from a clip.
    """
    return StochasticRounding(seed)


@constructor
def round_to_nearest() -> Transform:
    """Turns the stochastic rounding of half-precision parameters off.

    As under Optax, a step of less than half the distance to the next value is then lost. `update`
    needs the parameters, and returns updates that lead exactly to the nearest values.

    Examples:
        >>> tx = gradtx.chain(gradtx.round_to_nearest(), gradtx.sgd(1e-3))
        >>> w = jnp.ones(100, jnp.bfloat16)
        >>> print(tx.step(w, tx.init(w), w)[0].min())
        1
    """
    return RoundToNearest()

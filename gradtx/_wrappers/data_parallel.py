"""Averaging gradients over replicas, and sharing the state out among them (ZeRO-1)."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Program, State
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec import compat, numerics
from gradtx._spec.arguments import Flag, wrong_type
from gradtx._spec.axes import is_bound, sum_across, tracks_variation, vary, varying_axes
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Arrays, Leaf, Operation, compute
from gradtx._wrappers.packing import Packed
from gradtx._wrappers.shared.weighting import WEIGHT, batch_loss, batch_weight, marked, weighed


class DataParallel(Wrapper):
    axis_name: Any
    shard_state: bool

    stateless = True
    _keywords = frozenset({WEIGHT})
    reads_updates = False

    @property
    def _traits(self) -> Trait:  # type: ignore[override]
        return Trait.REARRANGES if self.shard_state else Trait.NONE

    @property
    def _acts_alone(self) -> bool:  # type: ignore[override]
        return not self.shard_state

    @property
    def averages_over(self) -> tuple[Hashable, ...]:
        return self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        if packer := _packer(inner):
            flow = packer.arrange(flow, inner)
        return flow.with_leaves(self._sharded(leaf, flow) for leaf in flow.leaves)

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        if self.shard_state:
            flow.refuse_rows("`shard_state=True` cuts across rows")
        flow = flow.computed()
        self._refuse_reduced(flow)
        run = functools.partial(self._run, inner=inner)
        # Stacks that are about to be made anyway are made first, to travel in few collectives.
        packer = _packer(inner.program)
        return marked(packer.around(run, flow, inner.program) if packer else run(flow)), state

    def _run(self, flow: Flow, inner: Inner) -> list[Leaf]:
        axes, weight = self.averages_over, batch_weight(flow, inner)
        self._refuse_unequal(weight, flow)
        replicas, extra = lax.axis_size(axes), dict(flow.extra)
        total = replicas if weight is None else lax.psum(weight, axes)
        moves = None
        if weight is not None:
            # A step of no weight is not taken, but a micro-batch of no weight still counts as one.
            if not inner.program.has(Trait.COMBINES_CALLS):
                moves = jnp.greater(total, 0)
            extra[WEIGHT] = total / replicas
        loss = batch_loss(flow)
        if loss is not None:
            extra["value"] = numerics.ratio(
                lax.psum(vary(weighed(loss, weight), axes), axes),
                numerics.cast(total, flow.scalar_dtype),
            )
        leaves = compute(self._summed(leaf, weight, flow) for leaf in flow.leaves)
        governed = flow.only_if(moves).replace(extra=extra)
        mean = governed.with_leaves(leaves).scaled(
            numerics.ratio(1.0, numerics.cast(total, flow.scalar_dtype))
        )
        leaves = [leaf.masked(moves) for leaf in inner(mean)]
        return list(map(_gathered, compute(leaves), flow.leaves)) if self.shard_state else leaves

    def _summed(self, whole: Leaf, weight: jax.Array | None, flow: Flow) -> Leaf:
        leaf = self._sharded(whole, flow)
        if not leaf.active:
            return leaf
        if not self.shard_state:
            # The gradient of a device's own parameter is already that of the sum of all losses.
            copied_over = tuple(a for a in self.averages_over if a not in leaf.layout.user_axes)
            return leaf.defer(_Sum(copied_over), weight)
        shards = leaf.layout.to_shards(weighed(whole.value, weight))
        return leaf.with_value(lax.psum_scatter(shards, self.axis_name))

    def _sharded(self, leaf: Leaf, flow: Flow) -> Leaf:
        if not self.shard_state:
            return leaf
        if not (flow.assumed_replicas or is_bound(self.axis_name)):
            raise Misuse(
                f"with `shard_state=True`, `init` must run inside the map over {self.axis_name!r}, "
                f"as in `jax.pmap(tx.init, axis_name={self.axis_name!r})`."
            )
        shards = flow.assumed_replicas or lax.axis_size(self.axis_name)
        layout = leaf.layout.replace(shard_axis=self.axis_name, shards=shards)
        param = None if leaf.param is None else layout.own_shard(leaf.exact_param)
        return leaf._replace(layout=layout, param=param, to_master_weight=None)

    def _refuse_unequal(self, weight: jax.Array | None, flow: Flow) -> None:
        for axis in varying_axes(weight).intersection(self.averages_over):
            if own := [flow.path(x) for x in flow.active if axis in x.layout.user_axes]:
                raise Misuse(
                    f"`weight=` differs between replicas, but {quoted(own)} is sharded over "
                    f"{axis!r}, so its gradient already mixes their losses. Multiply each loss by "
                    f"`weight / mean`, where `mean = jax.lax.pmean(weight, {axis!r})`, and pass "
                    "`weight=mean`."
                )

    def _refuse_reduced(self, flow: Flow) -> None:
        for axis in filter(tracks_variation, self.averages_over):
            reduced = [flow.path(x) for x in flow.active if axis not in varying_axes(x.array)]
            if reduced:
                raise Misuse(
                    f"the gradient of {quoted(reduced)} does not vary over {axis!r}, because "
                    "`shard_map(check_vma=True)` has summed it already. Differentiate with respect "
                    f"to `{compat.how_to_mark_varying('params', axis)}`, or leave data_parallel "
                    "out and take `jax.lax.pmean` of the loss."
                )


class _Sum(Operation):
    axes: tuple[Hashable, ...]

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: Any) -> tuple[jax.Array, Arrays]:
        return sum_across(weighed(leaf.value, inputs), self.axes), {}


def _packer(inner: Program) -> Packed | None:
    """The next stage, if it stacks leaves and governs all the rest."""
    stage = inner.nodes[0].stage if len(inner.nodes) == 1 else None
    return stage if isinstance(stage, Packed) else None


def _gathered(shard: Leaf, whole: Leaf) -> Leaf:
    part = shard.output
    output = None if part is None else shard.layout.gather(part)
    return whole._replace(present=shard.present).with_value(output, shard.holds)


@constructor
def data_parallel(axis_name: Any, shard_state: Flag = False) -> Transform:
    """Averages gradients, in float32, over the replicas of a `pmap` or a `shard_map`.

    Wherever a guard stands in the chain, all replicas take the same decision. `update(...,
    weight=w)` weights each replica's gradient. Later stages get the same mean of `value=`.
    `Rows` are exchanged as rows. In `shard_map`, a parameter that is sharded over the axis, as
    experts are, is not averaged: each part gets its own gradient of the mean loss.

    Args:
        axis_name: The mapped axis, or a tuple of them.
        shard_state: ZeRO-1: each replica keeps and updates one part of the later stages' state.
            `init` must then run inside the map. Rajbhandari et al., 2020, "ZeRO: Memory
            Optimizations Toward Training Trillion Parameter Models".

    Examples:
        >>> tx, w = gradtx.chain(gradtx.data_parallel("i"), gradtx.sgd(1.0)), jnp.array(0.0)
        >>> step = jax.vmap(lambda g: tx.step(g, tx.init(w), w)[0], axis_name="i")
        >>> print(step(jnp.array([1.0, 3.0])))
        [-2. -2.]
    """
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    if (
        axis_name in (None, ())
        or isinstance(axis_name, bool)
        or not isinstance(axis_name, Hashable)
    ):
        raise wrong_type("data_parallel: `axis_name`", "the name of a mapped axis", axis_name)
    if shard_state and isinstance(axis_name, tuple):
        raise ValueError(
            "data_parallel: `shard_state=True` takes one axis. For several, chain a plain "
            "data_parallel over the others before it."
        )
    return DataParallel(axis_name, shard_state)

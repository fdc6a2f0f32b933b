"""What travels along a chain: the leaves, and what is known about all of them together."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.jobs import Backend
from gradtx._chain.traits import Trait
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import Axes
from gradtx._spec.errors import NO_PARAMS, Misuse, quoted
from gradtx._spec.plain import Scalar
from gradtx._spec.selectors import Mask, OnLayers, Selector, evaluate, one_layer_each
from gradtx._spec.trees import Tree, dtype_of, rebox
from gradtx._storage.leaf import Leaf, compute
from gradtx._storage.param_rounding import Rounding
from gradtx._storage.slots import Slot, SlotPlan


class Scope(NamedTuple):
    """What a stage's place in the chain decides for it. It is known once the chain is built."""

    name: str = ""
    title: str = ""
    """The stage's, for the messages of work that it defers."""
    governed_by: Trait = Trait.NONE
    """The traits of the wrappers that govern it."""
    replicas: Axes = ()
    """The mapped axes over which the chain averages gradients."""
    unreduced_axes: Axes = ()
    """Those of `replicas` that have not been averaged over yet."""
    formats: tuple[tuple[Mask | None, str], ...] = ()
    """Masks, each with the format of its leaves' slots. A later one wins."""
    layers: Selector | None = None
    """The leaves whose first axis counts layers."""
    on_host: bool = False
    """Whether slots are kept in host memory."""
    shared_over: Axes = ()
    """The axes over which rules are to share whole arrays out."""
    counts_leaves: bool = False
    """Whether rules keep a step count for each leaf."""
    measure_norm: "Callable[[Flow], Flow] | None" = None
    """Sets `Flow.norm` in place of the engine's own reduction."""

    def layers_or(self, mask: Mask) -> Selector:
        """The leaves that have layers here, and those that `mask` selects."""
        chosen = OnLayers(mask, self.layers)
        return chosen if self.layers is None else self.layers | chosen


@dataclasses.dataclass(frozen=True)
class Flow:
    tree: Tree
    """The whole tree of parameters, or of gradients when no parameters were passed."""
    leaves: tuple[Leaf, ...]
    scope: Scope = Scope()  # noqa: RUF009
    """That of the stage whose turn it is."""
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keyword arguments of `update`."""
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What a stage has left for a later one. The engine only hands it on."""
    has_params: bool = True
    take_step: jax.Array | None = None
    """False when this step is skipped. `None` when no wrapper can skip it."""
    norm: jax.Array | None = None
    """The 2-norm of the leaves, if a stage has computed it."""
    may_apply: bool = False
    """Whether a stage may return new parameters, because nothing else will read the updates."""
    roundings: Mapping[int, Rounding | None] = dataclasses.field(default_factory=dict)
    """By position, how a narrow parameter's new value is rounded, unless a stage does that."""

    # Only `plan` reads these.
    is_gradient: bool = True
    """True until a stage turns the gradient into a direction or an update."""
    assumed_replicas: int | None = None
    """Stands in for the size of a mapped axis when the state is laid out outside the map."""

    def replace(self, **changes: Any) -> "Flow":
        return dataclasses.replace(self, **changes)

    def with_leaves(self, leaves: Iterable[Leaf]) -> "Flow":
        return self.replace(leaves=tuple(leaves), norm=None)

    def with_notes(self, **notes: object) -> "Flow":
        return self.replace(notes={**self.notes, **notes})

    def through(self, wrap: Callable[[Backend], Backend]) -> "Flow":
        """The flow whose leaves' work also passes through the back end that `wrap` makes."""
        backends = {x: x.extended(wrap) for x in {leaf.backend for leaf in self.leaves}}
        return self.replace(
            leaves=tuple(x._replace(backend=backends[x.backend]) for x in self.leaves)
        )

    def only_if(self, condition: jax.Array | None) -> "Flow":
        """The flow in which the step is also skipped unless `condition` holds."""
        return self.replace(take_step=numerics.both(self.take_step, condition))

    def computed(self) -> "Flow":
        """The same flow, with the work that was deferred on its leaves done."""
        return self.replace(leaves=tuple(compute(self.leaves)))

    @property
    def shown(self) -> Tree:
        """The tree as this stage's masks see it."""
        return one_layer_each(self.tree, self.scope.layers)

    @property
    def active(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.active]

    @functools.cached_property
    def scalar_dtype(self) -> np.dtype:
        """Float32, or float64 if any leaf is that wide."""
        dtypes = map(numerics.real, {leaf.layout.dtype for leaf in self.leaves})
        return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype("float32"))

    def scaled(self, factor: Scalar) -> "Flow":
        """The flow with every leaf multiplied by a scalar that is not negative."""
        factor = numerics.cast(factor, self.scalar_dtype)
        # Leaves that share a factor keep sharing one, so that they can still be stacked.
        earlier = {id(leaf.factor): leaf.factor for leaf in self.active if leaf.work is None}
        products = {key: factor if f is None else f * factor for key, f in earlier.items()}

        def scale(leaf: Leaf) -> Leaf:
            if leaf.active and leaf.work is None:
                return leaf._replace(factor=products[id(leaf.factor)])
            return leaf.map(_times, factor)

        norm = None if self.norm is None else self.norm * factor
        return self.replace(leaves=tuple(map(scale, self.leaves)), norm=norm)

    def rounded(self, leaf: Leaf, update_dtype: np.dtype | None = None) -> Leaf:
        """A narrow leaf with its new parameter, or with an update that leads there exactly."""
        rounding = self.roundings.get(leaf.members[0])
        if rounding is None or not leaf.active:
            return leaf
        return rounding.defer(leaf, self.salt(leaf), self.take_step, update_dtype)

    def narrowed(self, chosen: Sequence[bool], extra_too: bool = False) -> "Flow":
        """The flow with only the leaves at the chosen positions."""
        flow = self.with_leaves(leaf for leaf in self.leaves if chosen[leaf.members[0]])

        def narrow(argument: Any) -> Any:
            tree = Tree(argument)
            if tree.structure != flow.tree.structure:
                return argument
            return flow.as_tree(lambda leaf: tree.values[leaf.members[0]])

        if extra_too:
            return flow.replace(extra={name: narrow(x) for name, x in flow.extra.items()})
        return flow

    def storage_of(self, leaf: Leaf) -> str | None:
        """The name of the format in which its slots are kept, if that is not the wide one."""
        return self._formats.get(leaf.members[0])

    @functools.cached_property
    def _formats(self) -> dict[int, str]:
        formats: dict[int, str] = {}
        for mask, name in self.scope.formats:
            formats |= {at: name for at, chosen in enumerate(evaluate(mask, self.tree)) if chosen}
        return formats

    def slot_plan(self, slot: Slot) -> SlotPlan:
        """The entry of a stage's plan for one slot of all these leaves."""
        stores = [(leaf, slot.store(leaf.layout, self.storage_of(leaf))) for leaf in self.leaves]
        kept = [(leaf, store) for leaf, store in stores if store]
        return SlotPlan(slot, kept, self.scope.unreduced_axes, self.scope.on_host)

    def commit(self, new: PyTree, old: PyTree) -> PyTree:
        """The scalars to store: `new` in the dtypes of `old`, or `old` if the step is skipped."""

        def commit(new: Any, old: Any) -> Any:
            # Foreign state may start from a whole number, and a fraction must not be cut to one.
            is_cut = dtype_of(old) is None and dtype_of(new) is not None
            if hasattr(old, "dtype") and getattr(new, "dtype", None) != old.dtype and not is_cut:
                new = jnp.asarray(new, old.dtype)
            return numerics.select(self.take_step, new, old)

        return jax.tree.map(commit, new, old)

    def replica_rms(self, norm: jax.Array) -> jax.Array:
        """One figure for norms that still differ between replicas: their root mean square."""
        axes = self.scope.unreduced_axes
        return numerics.sqrt(lax.pmean(norm * norm, axes)) if axes else norm

    def as_tree(self, array_of: Callable[[Leaf], Any]) -> PyTree:
        """A tree of whole leaves for foreign code, with `None` for those that are not here."""
        nodes = [None] * len(self.tree.nodes)
        for leaf in self.leaves:
            at = leaf.members[0]
            nodes[at] = rebox(self.tree.nodes[at], array_of(leaf))
        return self.tree.join(nodes)

    def require_params(self) -> None:
        if not self.has_params:
            raise Misuse(NO_PARAMS)

    def refuse_rows(self, reason: str) -> None:
        paths = [self.path(leaf) for leaf in self.active if leaf.rows is not None]
        if paths:
            raise Misuse(
                f"cannot take the `Rows` gradient of {quoted(paths)}, because {reason}. Route the "
                "table past this stage with `partition`, or pass `rows.to_dense(height)`; "
                "`lazy_rows` keeps the idle rows of a dense gradient still."
            )

    def path(self, leaf: Leaf) -> str:
        return self.tree.paths[leaf.members[0]]

    def salt(self, leaf: Leaf, purpose: str = "rounding") -> np.ndarray:
        """A seed for each of the leaf's members that depends only on its path and `purpose`."""
        paths = tuple([self.tree.paths[i] for i in leaf.members])
        return _salts(purpose, paths, bool(leaf.layout.stack))


@functools.lru_cache(2**16)
def _salts(purpose: str, paths: tuple[str, ...], is_stack: bool) -> np.ndarray:
    """Equal salts are one object, so that a kernel takes them once and hashes each element once."""
    seeds = [zlib.crc32(f"{purpose}/{path}".encode()) for path in paths]
    return np.array(seeds if is_stack else seeds[0], np.uint32)


def _times(update: jax.Array, factor: jax.Array) -> jax.Array:
    return numerics.scaled(update, factor, update.dtype)

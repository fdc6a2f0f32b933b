"""What travels along a chain: the leaves, and what is known about all of them together."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics
from gradtx._core.arguments import PyTree
from gradtx._core.errors import NO_PARAMS, Misuse, listing
from gradtx._core.layout import Layout
from gradtx._core.trees import Tree, rebox


class Leaf(NamedTuple):
    """One array on its way from gradient to update.

    While `init` lays out the state, a leaf has only its members and its layout.
    """

    members: tuple[int, ...]
    """The positions in the tree that it stands for; several when it is a stack."""
    layout: Layout
    raw: Any = None
    """The value before widening and scaling. `None` means that the leaf rests."""
    factor: Any = None
    """A scalar by which `raw` is still to be multiplied. Holding it back lets the loss scale and
    the clip become one product, which XLA fuses into whatever reads the value."""
    param: Any = None
    rows: Any = None
    """For a row-sparse leaf, the distinct rows that `raw` and `param` hold."""
    present: Any = None
    """For each member, whether it has a gradient, where only the run can tell."""
    touched: Any = None
    """The rows of a dense leaf that take part in this step."""
    weighed: bool | None = None
    """Whether the keyword `weight=` has gone into its value."""
    result: Any = None
    """The new parameter, once a stage has applied the update itself."""

    @property
    def rests(self) -> bool:
        return self.raw is None

    @property
    def value(self) -> jax.Array:
        value = numerics.cast(self.raw, self.layout.wide)
        return value if self.factor is None else value * numerics.cast(self.factor, value.dtype)

    def holding(self, value: jax.Array | None) -> "Leaf":
        return self._replace(raw=value, factor=None)

    def ending_in(self, output: jax.Array | None, applied: bool) -> "Leaf":
        """The leaf with its new parameter if `applied`, and else with its update."""
        return self.holding(None)._replace(result=output) if applied else self.holding(output)

    def only(self, where: jax.Array | None) -> "Leaf":
        """The leaf with an update that changes nothing outside `where`."""
        if self.rests or where is None:
            return self
        return self.holding(jnp.where(where, self.value, numerics.no_change(self.layout.wide)))

    def applied(self) -> "Leaf":
        """The leaf with its update added to its parameter."""
        if self.rests:
            return self
        total = numerics.cast(self.param, self.layout.wide) + self.value
        return self.ending_in(numerics.cast(total, self.layout.dtype), applied=True)

    @property
    def output(self) -> jax.Array | None:
        """The new parameter if there is one, and else the update, if there is one."""
        return self.result if self.rests else self.value

    def unpadded(self) -> jax.Array | None:
        """Where the leaf holds real elements, not the padding of shards or rows."""
        layout = self.layout
        if self.rows is not None:
            return (self.rows < layout.shape[0]).reshape(-1, *[1] * (len(layout.shape) - 1))
        if layout.shard_axis is None or layout.size % layout.shards == 0:
            return None
        return layout.own_shard(jnp.ones(layout.lead + layout.shape, bool))

    def element_ids(self) -> jax.Array:
        """Each element's index in its flattened parameter, whatever the layout."""
        layout = self.layout
        if self.rows is None:
            ids = lax.iota(jnp.uint32, math.prod(layout.part)).reshape(layout.part)
        else:
            width = math.prod(layout.shape[1:])
            starts = self.rows.astype(jnp.uint32)[:, None] * np.uint32(width)
            ids = (starts + lax.iota(jnp.uint32, width)[None]).reshape(-1, *layout.shape[1:])
        if layout.axes:
            ids += lax.axis_index(layout.axes).astype(jnp.uint32) * np.uint32(ids.size)
        return jnp.broadcast_to(ids, layout.lead + ids.shape)


@dataclasses.dataclass(frozen=True)
class Flow:
    tree: Tree
    """The whole tree of parameters, or of gradients when no parameters were passed."""
    leaves: tuple[Leaf, ...]
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keyword arguments of `update`."""
    has_params: bool = True
    live: jax.Array | None = None
    """False when a guard skips this step. `None` when no guard governs."""
    norm: jax.Array | None = None
    """The 2-norm of the leaves, if a stage has computed it."""
    is_gradient: bool = True
    """True until a stage turns the gradient into a direction or an update. Only for `plan`."""
    optimizer_follows: bool = False
    """Whether a later stage may still do that. Only for `plan`."""
    accumulated: bool = False
    """Whether the leaves combine the gradients of several calls."""
    replicas: tuple[Hashable, ...] = ()
    """The mapped axes over which the chain averages gradients."""
    pending: tuple[Hashable, ...] = ()
    """Those of `replicas` that have not been averaged over yet."""
    assumed_replicas: int | None = None
    """Stands in for the size of a mapped axis when the state is laid out outside the map."""
    storage: str | None = None
    """The format in which slots are kept, if not the wide one."""
    is_rounded: bool = False
    """Whether an earlier stage has taken over the rounding of narrow parameters."""
    may_apply: bool = False
    """Whether a stage may return new parameters, because no one above it needs the updates."""

    def replace(self, **changes: Any) -> "Flow":
        return dataclasses.replace(self, **changes)

    def holding(self, leaves: Iterable[Leaf]) -> "Flow":
        return self.replace(leaves=tuple(leaves), norm=None)

    @property
    def moving(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if not leaf.rests]

    @property
    def real(self) -> np.dtype:
        """The dtype for scalars: float32, or float64 if any leaf is that wide."""
        dtypes = {numerics.real(leaf.layout.dtype) for leaf in self.leaves}
        return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype("float32"))

    def scaled(self, factor: jax.Array) -> "Flow":
        """The flow with every leaf multiplied by a scalar that is not negative."""
        factor = numerics.cast(factor, self.real)
        earlier = {id(leaf.factor): leaf.factor for leaf in self.moving}
        products = {key: factor if f is None else f * factor for key, f in earlier.items()}
        leaves = tuple(
            leaf if leaf.rests else leaf._replace(factor=products[id(leaf.factor)])
            for leaf in self.leaves
        )
        return self.replace(leaves=leaves, norm=None if self.norm is None else self.norm * factor)

    def keep(self, new: PyTree, old: PyTree) -> PyTree:
        """The state to store: `new` in the dtypes of `old`, or `old` if the step is skipped."""

        def keep(new: Any, old: Any) -> Any:
            if not hasattr(old, "dtype"):
                return new if self.live is None else jnp.where(self.live, new, old)
            same = getattr(new, "dtype", None) == old.dtype
            return numerics.select(self.live, new if same else jnp.asarray(new, old.dtype), old)

        return jax.tree.map(keep, new, old)

    def agreed(self, norm: jax.Array) -> jax.Array:
        """One figure for norms that still differ between replicas: their root mean square."""
        return numerics.sqrt(lax.pmean(norm * norm, self.pending)) if self.pending else norm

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
        paths = [self.path(leaf) for leaf in self.moving if leaf.rows is not None]
        if paths:
            raise Misuse(
                f"cannot take the `Rows` gradient of {listing(paths)}, because {reason}. Route the "
                "table past this stage with `partition`, or pass `rows.to_dense(height)`; "
                "`lazy_rows` keeps the idle rows of a dense gradient still."
            )

    def path(self, leaf: Leaf) -> str:
        return self.tree.paths[leaf.members[0]]

    def salt(self, leaf: Leaf, purpose: str) -> np.ndarray:
        """A seed for each of the leaf's members that depends only on its path and `purpose`."""
        seeds = [zlib.crc32(f"{purpose}/{self.tree.paths[i]}".encode()) for i in leaf.members]
        return np.array(seeds, np.uint32).reshape(leaf.layout.lead)

"""A state, real or abstract, seen through its sites: its replicas, dtypes and devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import on_host
from gradtx._chain.meshes import mesh_of, named_sharding
from gradtx._chain.transform import Transform
from gradtx._checkpoint.blank import blank_state, home_of, joined
from gradtx._checkpoint.forms import Form
from gradtx._checkpoint.index import StateEntry, StateIndex, is_key, plain
from gradtx._checkpoint.names import spell_path
from gradtx._spec import compat
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, listing, sentences
from gradtx._spec.trees import Tree, is_array


class StateView:
    """Reads the values of a state, or builds another state like it.

    Replicas lie either along leading axes of every array, as `pmap` has them, or, as `shard_map`
    has them, one after the other along the first axis of those slots that differ between them.
    """

    def __init__(self, index: StateIndex, state: PyTree, what: str) -> None:
        self.tree, self.index = Tree(state), index
        self.models = dict(zip(self.tree.keys, self.tree.values, strict=True))
        pairs = zip(self.tree.keys, map(plain, self.tree.values), strict=True)
        self.arrays = {keys: x for keys, x in pairs if is_array(x)}
        self._allow_for_absent_scalars()
        self._check_positions(what)
        self.lead = self._leading_axes()
        if self.index.is_sharded:
            self.index = index.over(self._shards())
            self._allow_for_absent_scalars()
        self._check_shapes(what)

    @staticmethod
    def like(tx: Transform, params: PyTree, like: PyTree) -> "StateView":
        index = StateIndex(tx, Tree(params))
        return StateView(index, blank_state(index) if like is None else like, "`like`")

    @property
    def replicas(self) -> int | None:
        """How many replicas `data_parallel` averages over. `None` if the state does not show it."""
        axes = self.index.program.replica_axes
        if not axes:
            return 1
        if len(self.lead) >= len(axes):
            return math.prod(self.lead[-len(axes) :])
        mesh = mesh_of(self.arrays.values()) or mesh_of(self.index.tree.values)
        if mesh and set(axes) <= set(mesh.shape):
            return math.prod(mesh.shape[axis] for axis in axes)
        pieces = max(map(self._pieces, self.index.sites), default=1)
        return pieces if pieces > 1 and len(axes) == 1 else None

    def dtype(self, site: StateEntry) -> np.dtype:
        return site.layout.dtype if site.format else self.arrays[site.keys].dtype

    def copies(self, site: StateEntry) -> int:
        """How many whole values of `site` the state holds."""
        return self._pieces(site) // (1 if site.layout.shard_axis is None else site.layout.shards)

    def form(self, site: StateEntry) -> Form:
        bare = site._replace(stage="", keys=(), names=("",) * len(site.names), start=None)  # type: ignore[arg-type]
        bare = bare._replace(members=(), params=(), slot=None)
        shapes = tuple(self.arrays[keys].shape for keys in site.parts)
        return Form(bare, self.lead, self._pieces(site), shapes, self.dtype(site))

    def read(self, site: StateEntry, fetch: Callable[[Any], Any] | None = None) -> np.ndarray:
        """The values as `[replica, entry, *shape]`, with one replica if all have the same.

        `fetch` brings each array within this host's reach.
        """
        arrays, is_shard = [self.arrays[keys] for keys in site.parts], site.layout.shard_axis
        arrays = list(map(fetch, arrays)) if fetch else arrays
        if not all(getattr(x, "is_fully_addressable", True) for x in arrays):
            raise Misuse(f"{site.names[0]!r} is spread over several hosts. Save it with Orbax.")
        if self.index.program.replica_axes and not site.unreduced_axes and is_shard is None:
            return site.unpack([self._one_replica(x) for x in arrays])
        values = self.form(site).read([np.asarray(x) for x in arrays])
        if all(x.tobytes() == values[0].tobytes() for x in values[1:]):
            return values[:1]
        if is_shard is not None:
            raise Misuse(
                f"the shards of {site.names[0]!r} must lie along the last of the state's replica "
                f"axes {self.lead}, and be the same along the others."
            )
        return values

    def build(self, values_of: Callable[[StateEntry], np.ndarray]) -> PyTree:
        """A state like this one, from values as `read` gives them. It may keep their memory."""
        return self.filled(lambda site: self.placed(site, values_of(site)))

    def filled(self, arrays_of: Callable[[StateEntry], list[Any]]) -> PyTree:
        """A state like this one, from the arrays that each site stores."""
        placed: dict[Any, Any] = {}
        for site in self.index.sites:
            for keys, x in zip(site.parts, arrays_of(site), strict=True):
                # An abstract state may not tell its memory, and `pmap` cannot use the host's.
                is_abstract = not isinstance(self.models[keys], jax.Array)
                placed[keys] = on_host(x) if site.on_host and is_abstract and not self.lead else x
        return self.tree.like([placed.get(keys, x) for keys, x in self.models.items()])

    def placed(self, site: StateEntry, values: np.ndarray) -> list[Any]:
        pairs = zip(site.parts, self.form(site).write(values), strict=True)
        return [placed_like(x, self.models[keys]) for keys, x in pairs]

    def _pieces(self, site: StateEntry) -> int:
        """How many replicas' arrays the state holds for `site`."""
        if self.lead:
            return math.prod(self.lead)
        if site.layout.shard_axis is not None:
            return site.layout.shards
        keys, shape = next(iter(site.parts.items()))
        if not (site.unreduced_axes and site.layout.shape) or 0 in shape:
            return 1
        return max(self.arrays[keys].size // math.prod(shape), 1)

    def _one_replica(self, x: Any) -> np.ndarray:
        """Fetches one device's copy, where that has all of a replica's, instead of all copies."""
        n = len(self.lead)
        held = x.addressable_data(0) if n and isinstance(x, jax.Array) else x
        whole = np.asarray(held if held.shape[n:] == x.shape[n:] else x)
        return whole[(0,) * n + (None, ...)]

    def _leading_axes(self) -> tuple[int, ...]:
        for site in sorted(self.index.sites, key=lambda site: not site.is_scalar)[:1]:
            keys, shape = next(iter(site.parts.items()))
            found = self.arrays[keys].shape
            return tuple(found[: max(len(found) - len(shape), 0)])
        return ()

    def _shards(self) -> int:
        if self.lead:
            return self.lead[-1]
        axis = self.index.program.replica_axes[-1]
        for site in (site for site in self.index.sites if site.layout.shard_axis is not None):
            sharding = named_sharding(self.arrays[next(iter(site.parts))])
            used = jax.tree.leaves(tuple(sharding.spec)) if sharding else []
            if sharding and any(x != axis and sharding.mesh.shape[x] > 1 for x in used):
                raise Misuse(
                    f"{site.names[0]!r} is cut over {listing(used)}, but shards can only be put "
                    f"together over {axis!r} alone. Save this state with Orbax."
                )
        mesh = mesh_of(self.arrays.values()) or mesh_of(self.index.tree.values)
        return mesh.shape.get(axis, 1) if mesh else 1

    def _allow_for_absent_scalars(self) -> None:
        """Optax's state does not have all the scalars that the engine has."""
        if not self.index.tx._shows_stages:
            sites = self.index.sites
            self.index.sites = [x for x in sites if not x.is_scalar or x.keys in self.arrays]

    def _check_positions(self, what: str) -> None:
        expected = dict.fromkeys(keys for site in self.index.sites for keys in site.parts)
        missing = [spell_path(keys) for keys in expected if keys not in self.arrays]
        extra = [spell_path(keys) for keys in self.arrays if keys not in expected]
        if missing or extra:
            raise Misuse(
                f"{what} is not this optimizer's state for these parameters."
                + sentences({"It lacks": missing, "It should not have": extra})
            )

    def _check_shapes(self, what: str) -> None:
        for site in self.index.sites:
            for keys, shape in site.parts.items():
                found, axis = self.arrays[keys].shape, len(site.layout.lead)
                shape = self.lead + shape if self.lead else joined(shape, axis, self._pieces(site))
                if found != shape:
                    hint = " Shards from `shard_map` must still be on their mesh."
                    raise Misuse(
                        f"{what} should have shape {shape} at {spell_path(keys)!r}, but has "
                        f"{found}. `params` must be one copy, without a replica axis."
                        + hint
                        * (self.index.is_sharded and not self.lead)
                    )


def placed_like(x: np.ndarray, model: Any) -> jax.Array:
    """`x` with the type of `model`, and on its devices if it is committed to any."""
    value: Any = x
    if is_key(model):
        value = compat.key_like(value, model)
    elif not x.shape and getattr(model, "weak_type", not is_array(model)):
        value = jnp.asarray(x.item()) if jnp.result_type(x.item()) == x.dtype else x
    return jax.device_put(value, home_of(model))

"""Building one site of the new state on its devices.

Each site is one call of a compiled function, which like sites share. So the devices need room for
just one of them besides the two states, and a state in host memory passes through piece by piece.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gradtx._backends.memory import on_device
from gradtx._chain.meshes import _fit, axes_of, named_sharding
from gradtx._checkpoint.blank import home_of
from gradtx._checkpoint.forms import Form, Held
from gradtx._spec import compat, numerics


class Workplace:
    """The devices of one array of the new state. Their axes are Auto, as in a step."""

    def __init__(self, model: Any) -> None:
        home = _concrete_home(model)
        self.mesh, self.device = None, None
        if isinstance(home, NamedSharding):
            self.mesh = _with_auto_axes(home.mesh)
        elif home is not None:
            (self.device,) = home.device_set

    def run(self, f: Callable[..., Any], *args: Any) -> Any:
        """`f(*args)` on these devices, wherever the arrays in `args` are."""
        arrays = {id(x): x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)}
        here = {key: self._fetched(on_device(x)) for key, x in arrays.items()}
        with compat.set_mesh(self.mesh):
            results = f(*jax.tree.map(lambda x: here.get(id(x), x), args))
        return jax.block_until_ready(results)  # Or all sites would be under way at once.

    def build(
        self, form: Form, models: list[Any], entries: list[Any], starts: list[Any]
    ) -> list[Any]:
        """A site's stored arrays. What `entries` lack, in whole or in part, comes from `starts`."""
        homes = list(map(_concrete_home, models))
        shardings = tuple(NamedSharding(self.mesh, x.spec) if self.mesh else None for x in homes)
        if _is_unchanged(form, entries):
            parts = self.run(_compiled(_copy, form, shardings), entries[0].parts)
        else:
            parts = self.run(_compiled(_assemble, form, shardings), entries, starts)
        return [
            jax.device_put(x, home) if home else x for x, home in zip(parts, homes, strict=True)
        ]

    def _fetched(self, x: jax.Array) -> jax.Array:
        sharding = named_sharding(x)
        if self.mesh is None and (self.device or sharding):
            # Only the one shard is free of the type that the array had on its mesh.
            return jax.device_put(x, self.device or jax.local_devices()[0]).addressable_data(0)
        if self.mesh is None:
            return x
        if sharding and _with_auto_axes(sharding.mesh) == self.mesh:
            return jax.device_put(x, NamedSharding(self.mesh, sharding.spec))
        # From other devices it comes in pieces, cut as before where this mesh can.
        names = self.mesh.axis_names
        spec = [
            tuple(a for a in axes_of(e) if a in names) for e in (sharding.spec if sharding else ())
        ]
        return jax.device_put(
            x, NamedSharding(self.mesh, _fit(tuple(spec), x.shape, self.mesh, names))
        )


def on_every_host(x: Any) -> np.ndarray:
    """A small array in NumPy, also if other processes hold parts of it."""
    if not getattr(x, "is_fully_addressable", True) and not x.is_fully_replicated:
        x = jax.device_put(on_device(x), NamedSharding(x.sharding.mesh, PartitionSpec()))
    return np.array(x)


def whole(entry: Any, form: Form) -> jax.Array:
    """An entry's values as `[copy, *shape]`, with one copy or as many as `form` has."""
    if not isinstance(entry, Held):
        return jnp.asarray(entry)[None]
    values, site = entry.form.read(entry.parts), entry.form.site
    x = lax.dynamic_index_in_dim(values, entry.member, 1, keepdims=False)
    if entry.factor is not None:
        x = x.astype(numerics.wide(x.dtype)) * entry.factor
    if entry.form.lead == form.lead != () and site.unreduced_axes in ((), form.site.unreduced_axes):
        # The same replicas. Only those along the last axis may have shared their copy, or will.
        return jnp.repeat(x, entry.form.pieces // len(x), 0)[:: form.pieces // form.copies]
    if len(x) == 1 or (len(x) == form.copies and site.unreduced_axes == form.site.unreduced_axes):
        return x
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x[:1]  # As in a load, a count has no mean.
    mean = x.astype(numerics.wide(x.dtype)).mean(0, keepdims=True)
    return jnp.where((x == x[:1]).all(0), x[:1], mean)


def grown(x: jax.Array, start: Any, shape: tuple[int, ...]) -> jax.Array:
    """`x`, of shape `[copy, ...]`, continued to `shape` with the elements of `start`."""
    if x.shape[1:] == shape:
        return x
    widths = [(0, 0), *((0, new - old) for old, new in zip(x.shape[1:], shape, strict=True))]
    is_old = jnp.pad(jnp.ones(x.shape, bool), widths)
    return jnp.where(is_old, jnp.pad(x, widths), jnp.asarray(start).astype(x.dtype))


def _assemble(form: Form, entries: list[Any], starts: list[Any]) -> list[jax.Array]:
    shape, columns = form.site.layout.shape, []
    for entry, start in zip(entries, starts, strict=True):
        x = jnp.asarray(start) if entry is None else whole(entry, form)
        x = x.astype(form.dtype) if entry is None else grown(x.astype(form.dtype), start, shape)
        columns.append(jnp.broadcast_to(x, (form.copies, *shape)))
    return form.write(jnp.stack(columns, 1))


def _copy(form: Form, parts: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(x) for x in parts]


def _is_unchanged(form: Form, entries: Sequence[Any]) -> bool:
    """Whether the entries are all of one old site, in order, which is stored as the new one is."""
    return all(
        isinstance(x, Held)
        and x.form == form
        and x.member == i
        and x.factor is None
        and x.parts[0] is entries[0].parts[0]
        for i, x in enumerate(entries)
    )


@functools.lru_cache(256)
def _compiled(f: Callable[..., Any], form: Form, shardings: tuple[Any, ...]) -> Callable[..., Any]:
    return jax.jit(functools.partial(f, form), out_shardings=list(shardings))


def _concrete_home(model: Any) -> Any:
    home = home_of(model)
    return NamedSharding(compat.current_mesh(), home) if isinstance(home, PartitionSpec) else home


def _with_auto_axes(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))

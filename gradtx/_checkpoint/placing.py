"""Building one entry of a state from saved values, on the devices where it belongs.

Values in NumPy are arranged on the host. Those of a live state stay on the devices: each entry is
one call of a compiled function, which like entries share. So the devices need room for just one
entry besides the two states, and a state in host memory passes through piece by piece.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gradtx._backends.memory import on_device
from gradtx._chain.meshes import axes_of, fitted_spec, named_sharding
from gradtx._checkpoint.entries import is_key
from gradtx._checkpoint.forms import Form, Saved, stacked
from gradtx._checkpoint.fresh import home_of
from gradtx._spec import compat, numerics
from gradtx._spec.axes import AnyMesh
from gradtx._spec.trees import is_array

Values = Sequence[Saved | None]
Starts = Sequence[jax.typing.ArrayLike | None]


def placed(form: Form, values: Values, starts: Starts, models: Sequence[Any]) -> list[jax.Array]:
    """The stored arrays, like `models`. What `values` lack comes from `starts`."""
    given = [x for x in values if x]
    if given[0].is_numpy if given else not form.layout.shape:
        return list(map(placed_like, _assembled(np, form, values, starts), models))
    workplace, homes = Workplace(models[0]), list(map(_concrete_home, models))
    mesh = workplace.mesh
    shardings = tuple(NamedSharding(mesh, x.spec) if mesh else None for x in homes)
    if _is_unchanged(form, values):
        parts = workplace.run(_copying(shardings), given[0].parts)
    else:
        parts = workplace.run(_assembling(form, shardings), values, starts)
    parts = [jax.device_put(x, home) if home else x for x, home in zip(parts, homes, strict=True)]
    return [compat.key_like(x, y) if is_key(y) else x for x, y in zip(parts, models, strict=True)]


def placed_like(x: np.ndarray, model: Any) -> jax.Array:
    """`x` with the type of `model`, and on its devices if it is committed to any."""
    value: Any = x
    if is_key(model):
        value = compat.key_like(value, model)
    elif not x.shape and getattr(model, "weak_type", not is_array(model)):
        value = jnp.asarray(x.item()) if jnp.result_type(x.item()) == x.dtype else x
    return jax.device_put(value, home_of(model))


def _assembled(xp: ModuleType, form: Form, values: Values, starts: Starts) -> list[Any]:
    shape, dtype, members = (form.copies, *form.layout.shape), form.layout.dtype, []
    for value, start in zip(values, starts, strict=True):
        x = xp.asarray(start if value is None else _copies(xp, value, form.copies), dtype)
        if value is not None and value.shape != form.layout.shape:
            widths = [(0, 0), *((0, b - a) for a, b in zip(value.shape, shape[1:], strict=True))]
            is_old = xp.pad(xp.ones(x.shape, bool), widths)
            x = xp.where(is_old, xp.pad(x, widths), xp.asarray(start, dtype))
        members.append(x if x.shape == shape else xp.array(xp.broadcast_to(x, shape)))
    return form.write(stacked(members, 1))


def _copies(xp: ModuleType, value: Saved, wanted: int) -> np.ndarray:
    """The value as `[copy, *shape]`, with one copy or as many as are wanted."""
    x = value.read()
    if value.factor is not None:
        x = x.astype(numerics.wide(x.dtype)) * value.factor
    if value.is_averaged and jnp.issubdtype(x.dtype, jnp.inexact):
        wide = x.astype(numerics.wide(x.dtype))
        return xp.where((x == x[:1]).all(0), wide[:1], wide.mean(0, keepdims=True))
    if value.is_averaged:
        return x[:1]  # A count or a key has no mean.
    # Otherwise the numbers differ only where neighbours are the same.
    return x if len(x) in (1, wanted) else x[np.arange(wanted) * len(x) // wanted]


def _is_unchanged(form: Form, values: Values) -> bool:
    """Whether the values are all of one old entry, in order, which is stored as the new one is."""
    first = values[0]
    return first is not None and all(
        x is not None
        and (x.form, x.member, x.factor, x.is_averaged) == (form, i, None, False)
        and x.parts[0] is first.parts[0]
        for i, x in enumerate(values)
    )


@functools.lru_cache(256)
def _assembling(form: Form, shardings: tuple[NamedSharding | None, ...]) -> Callable[..., Any]:
    return jax.jit(functools.partial(_assembled, jnp, form), out_shardings=list(shardings))


@functools.lru_cache(256)
def _copying(shardings: tuple[NamedSharding | None, ...]) -> Callable[..., Any]:
    return jax.jit(lambda parts: [jnp.copy(x) for x in parts], out_shardings=list(shardings))


def has_equal_copies(value: Saved) -> bool:
    if value.is_numpy:
        return all(x.tobytes() == value.read()[0].tobytes() for x in value.read())
    return bool(Workplace(value.parts[0]).run(_has_equal_copies, value))


@jax.jit
def _has_equal_copies(value: Saved) -> jax.Array:
    x = value.read()
    return jnp.array_equal(x, jnp.broadcast_to(x[:1], x.shape), equal_nan=True)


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
        return jax.block_until_ready(results)  # Or all entries would be under way at once.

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
            x, NamedSharding(self.mesh, fitted_spec(tuple(spec), x.shape, self.mesh, names))
        )


def on_every_host(x: Any) -> np.ndarray:
    """A small array in NumPy, also if other processes hold parts of it."""
    if not getattr(x, "is_fully_addressable", True) and not x.is_fully_replicated:
        x = jax.device_put(on_device(x), NamedSharding(x.sharding.mesh, PartitionSpec()))
    return np.array(x)


def _concrete_home(model: Any) -> Any:
    home = home_of(model)
    return NamedSharding(compat.current_mesh(), home) if isinstance(home, PartitionSpec) else home


def _with_auto_axes(mesh: AnyMesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))

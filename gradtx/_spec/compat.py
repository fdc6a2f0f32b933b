"""What JAX does not promise, and what differs between its versions from 0.7.2 on.

Each function uses the newest spelling where it exists. Other modules call these, and never look at
JAX's version themselves.
"""

import contextlib
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax import lax
from jax.core import ShapedArray

# Untyped views of the modules, since the type checker sees one version only.
_jax: Any = jax
_lax: Any = lax

CHECKPOINTS = ("remat2", "checkpoint")
"""The names that the primitive of `jax.checkpoint` has had."""

MARK_VARYING = "pvary"
"""The name of the primitive of `mark_varying`."""


def require_host_memory(feature: str) -> None:
    """Older versions move an array in host memory back to the device, or fail to compile."""
    if jax.__version_info__[:3] < (0, 10, 2):
        raise NotImplementedError(
            f"{feature} needs JAX 0.10.2 or later, and this is JAX {jax.__version__}. Upgrade JAX, "
            "or leave it out: the results and the checkpoints are the same without it."
        )


def _accepts(function: Any, keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def axes_varied_over(aval: Any) -> frozenset[Hashable]:
    """The axes of `shard_map` over which a value of this type differs between devices."""
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return frozenset(aval.vma)


def varying_like(aval: ShapedArray, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    """The type of a kernel's result that has this shape, and is otherwise like `aval`."""
    keyword = "manual_axis_type" if hasattr(aval, "manual_axis_type") else "vma"
    return jax.ShapeDtypeStruct(shape, aval.dtype, **{keyword: getattr(aval, keyword)})


def mark_varying(x: object, axes: tuple[Hashable, ...]) -> Any:
    if hasattr(lax, "pcast"):
        return _lax.pcast(x, axes, to="varying")
    return _lax.pvary(x, axes)


def marked_axes(x: object) -> frozenset[Hashable]:
    """The axes over which `x` is a direct result of `mark_varying`, and so is really replicated.

    JAX does not promise that a tracer knows the equation that made it. If not, there are none.
    """
    equation: Any = getattr(x, "parent", None)
    is_mark = getattr(getattr(equation, "primitive", None), "name", "") == MARK_VARYING
    return frozenset(equation.params["axes"] if is_mark else ())


def is_argument_of_shard_map(x: object) -> bool:
    """Whether `x` is known to be one, and so varies only where its `in_specs` cut it up.

    JAX does not promise what this reads either. Where it is missing, the answer is no.
    """
    frame = getattr(getattr(x, "_trace", None), "frame", None)
    traced_for = getattr(getattr(frame, "debug_info", None), "traced_for", None)
    return traced_for == "shard_map" and getattr(x, "parent", x) is None


def how_to_mark_varying(name: str, axis: Hashable) -> str:
    """The source of the call that `mark_varying` makes, for a message."""
    if hasattr(lax, "pcast"):
        return f"jax.lax.pcast({name}, {axis!r}, to='varying')"
    return f"jax.lax.pvary({name}, {axis!r})"


def all_gather_invariant(x: jax.Array, axis: Hashable) -> jax.Array:
    """`all_gather`, with a result that `shard_map` knows to be the same on all devices."""
    if _accepts(lax.all_gather, "to"):
        return _lax.all_gather(x, axis, to="invarying")
    return _lax.all_gather_invariant(x, axis)


def is_ref(x: object) -> bool:
    """Whether `x` is a `jax.Ref`. In 0.7, a traced one passes for a `jax.Array` instead."""
    if isinstance(x, jax.core.Tracer):
        return isinstance(x.aval, jax.ref.AbstractRef)
    return not isinstance(x, jax.Array) and isinstance(x, jax.Ref)


def reshard(x: object, sharding: Any) -> Any:
    return (_jax if hasattr(jax, "reshard") else _jax.sharding).reshard(x, sharding)


def current_mesh() -> Any:
    """The mesh of the enclosing `jax.set_mesh`, with its devices."""
    if hasattr(jax.sharding, "get_mesh"):
        return _jax.sharding.get_mesh()
    return _jax.device_put(0, jax.P()).sharding.mesh


def set_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """`jax.set_mesh`. `None` hides the enclosing mesh, which in 0.7 takes an empty mesh."""
    return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()) if mesh is None else mesh)


def pmap_results_on_mesh(tree: Any) -> Any:
    """The same arrays, with a `NamedSharding` for any that an older `pmap` has returned."""

    def convert(x: Any) -> Any:
        if type(getattr(x, "sharding", None)).__name__ != "PmapSharding":
            return x
        devices = np.array([shard.device for shard in x.addressable_shards])
        mesh = jax.sharding.Mesh(devices, ("replicas",))
        spec = jax.P("replicas") if x.shape[:1] == (mesh.size,) else jax.P()
        # With several processes, `device_put` cannot move such an array to this one's devices.
        source = np.asarray(x) if jax.process_count() > 1 else x
        return jax.device_put(source, jax.NamedSharding(mesh, spec))

    return jax.tree.map(convert, tree)


def key_like(data: Any, model: Any) -> jax.Array:
    """Typed keys from their raw words. `model` is such a key, or its shape and dtype."""
    if _accepts(jax.random.wrap_key_data, "dtype"):
        return _jax.random.wrap_key_data(data, dtype=model.dtype)
    kinds: list[Any] = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), model)
    return jax.random.wrap_key_data(data, impl=kinds[0])


def bind(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Applies a primitive with the parameters that an equation has recorded for it."""
    keywords, functions = primitive.get_bind_params(params), ()
    if isinstance(keywords, tuple):
        functions, keywords = keywords
    return primitive.bind(*functions, *args, **keywords)


def jaxprs_in_params(params: Mapping[str, Any]) -> Iterator[Any]:
    """The bodies that an equation calls."""
    is_moved = hasattr(jax.extend.core, "jaxprs_in_params")
    return (_jax.extend.core if is_moved else _jax.core).jaxprs_in_params(params)


def donated_pairs(context: Any) -> Iterator[tuple[str, str, str]]:
    """Each result that reuses a donated argument: its name, the argument's memory and its own.

    `context` is a lowering rule's. JAX has written the pairs on the program's first function.
    """

    def read(attributes: Any, name: str) -> Any:
        return attributes[name].value if name in attributes else None

    main = context.module_context.module.body.operations[0]
    for argument in main.arg_attrs if "arg_attrs" in main.attributes else ():
        if (position := read(argument, "tf.aliasing_output")) is not None:
            result = main.result_attrs[position]
            kinds = [read(x, "mhlo.memory_kind") for x in (argument, result)]
            yield read(result, "jax.result_info"), kinds[0], kinds[1]


def may_be_split(context: Any) -> bool:
    """Whether the compiler may split an operation over devices. `context` is a lowering rule's."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # Inside a map, which need not cover all of the mesh.
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return bool(getattr(axes, "num_devices", 1) > 1)


def has_effects(equation: jax.extend.core.JaxprEqn) -> bool:
    """Whether it prints or writes. JAX counts naming a mapped axis as an effect too."""
    return any(type(x).__name__ != "NamedAxisEffect" for x in equation.effects)


def is_function(setting: object) -> bool:
    """Whether an equation's parameter holds Python code, which JAX may have wrapped."""
    is_code = callable(setting) or hasattr(setting, "call_wrapped")
    return is_code and not isinstance(setting, type)

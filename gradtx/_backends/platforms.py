"""A call whose implementation is chosen when it is compiled, and is plain JAX when transformed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradtx._spec import compat

Function = Callable[..., Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PlatformCall:
    """Several functions from arrays to arrays of the types `results`, which compute the same."""

    portable: Function
    native: Callable[[str, bool], Function]
    """Takes the platform, and whether the compiler may split the arrays among several devices."""
    results: Sequence[Any]
    on_transform: Callable[[str], None]
    """Is told why `portable` runs instead."""

    def __call__(self, *arrays: Any) -> list[Any]:
        return list(_primitive().bind(*arrays, call=self))

    def __repr__(self) -> str:
        return "kernels"


@functools.cache
def _primitive() -> Any:
    primitive = Primitive("gradtx_fused")
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, call: call.portable(*arrays))
    primitive.def_abstract_eval(lambda *types, call: call.results)
    ad.primitive_jvps[primitive] = _jvp
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, functools.partial(_lower, None))
    for platform in "cpu", "tpu":
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform)
    return primitive


def _lower(platform: str | None, context: Any, *values: Any, call: PlatformCall) -> Any:
    function = call.portable
    if platform is not None:
        function = call.native(platform, compat.may_be_split(context))
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], call: PlatformCall) -> Any:
    call.on_transform("it is being differentiated")
    return jax.jvp(call.portable, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _batch(arrays: Sequence[Any], axes: Sequence[Any], call: PlatformCall) -> Any:
    call.on_transform("it is under `vmap`")
    results = jax.vmap(call.portable, tuple(axes))(*arrays)
    return results, [0] * len(results)

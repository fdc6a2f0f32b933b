"""What `explain` returns: a sentence for each gradient, and the compiler's figures."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from gradtx._backends.jobs import is_staging
from gradtx._chain.plans import over_arrays
from gradtx._spec import compat
from gradtx._spec.arguments import PyTree
from gradtx._spec.trees import is_array, is_mutable

Measurement = Callable[[], int | str]
"""Compiles a step. Returns its bytes, or the reason why there is no figure."""

_TRACED = "nothing can be compiled inside a map, `jit` or another transformation"
_MUTABLE = "some of the arguments are mutable arrays, which cannot be donated"
_UNREPORTED = "this platform's compiler does not report its memory"


class Explanation(dict[str, str]):
    """A dict from each parameter's path to when its gradient is released, or why it is kept."""

    def __init__(self, sentences: Mapping[str, str], ours: Measurement, plain: Measurement) -> None:
        super().__init__(sentences)
        self._ours, self._plain = functools.cache(ours), functools.cache(plain)

    @property
    def bytes(self) -> int | None:
        """What the donated step needs on one device, or `None` if the compiler cannot be asked.

        That is its arguments, its temporaries, and the results that reuse no argument.
        """
        figure = self._ours()
        return figure if isinstance(figure, int) else None

    @property
    def plain_bytes(self) -> int | None:
        """The same for `jax.value_and_grad` and then `tx.step`."""
        figure = self._plain()
        return figure if isinstance(figure, int) else None

    def __str__(self) -> str:
        lines = [f"{path or 'params'}: {sentence}" for path, sentence in self.items()]
        if self.bytes is None or self.plain_bytes is None:
            return "\n".join([*lines, f"Memory is not measured: {self._ours()}."])
        width = len(f"{max(self.bytes, self.plain_bytes):,}")
        lines += [
            "Memory on one device by the compiler, with the parameters and the state donated:",
            f"  value_and_step           {self.bytes:{width},} bytes",
            f"  value_and_grad and step  {self.plain_bytes:{width},} bytes",
        ]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy has only the sentences, since the loss may not be picklable."""
        return dict, (dict(self),)


def measurement(step: Callable[..., Any], arguments: tuple[Any, ...]) -> Measurement:
    """For `step(params, state, args, extra)`. It keeps only the arrays' types and shardings."""
    leaves = jax.tree.leaves(arguments)
    if is_staging() or any(isinstance(x, jax.core.Tracer) for x in leaves):
        return lambda: _TRACED
    if any(map(is_mutable, leaves)):
        return lambda: _MUTABLE
    mesh = None if jax.sharding.get_abstract_mesh().empty else compat.current_mesh()
    return functools.partial(_compiled_bytes, step, jax.tree.map(_abstract, arguments), mesh)


def _abstract(x: Any) -> Any:
    if not is_array(x) or isinstance(x, jax.ShapeDtypeStruct):
        return x
    aval, sharding = jax.typeof(x), x.sharding if getattr(x, "committed", False) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _compiled_bytes(step: Callable[..., Any], arguments: PyTree, mesh: Any) -> int | str:
    def in_donated_order(arguments: PyTree) -> list[jax.Array]:
        value, params, state = step(*arguments)
        return [x for x in jax.tree.leaves((params, state, value)) if is_array(x)]

    of_arrays, arrays = over_arrays(in_donated_order, arguments)
    count = sum(map(is_array, jax.tree.leaves(arguments[:2])))
    jitted = jax.jit(
        lambda donated, others: of_arrays(donated + others), donate_argnums=0, keep_unused=True
    )
    with contextlib.nullcontext() if mesh is None else compat.set_mesh(mesh):
        memory = jitted.lower(arrays[:count], arrays[count:]).compile().memory_analysis()
    return _UNREPORTED if memory is None else total_bytes(memory)


def total_bytes(memory: Any) -> int:
    """The arguments, the temporaries and the results that reuse no argument, in an analysis."""
    new_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_results)

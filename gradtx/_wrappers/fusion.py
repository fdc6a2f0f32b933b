"""Running each leaf's work as one generated kernel."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator, Sequence

from gradtx._backends.cpu.build import NO_COMPILER
from gradtx._backends.fused import Fused
from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, State
from gradtx._chain.stage import Wrapper
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import Flag
from gradtx._spec.errors import warn
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Leaf

_REASONS = contextvars.ContextVar[dict[int, str | None] | None]("reasons", default=None)
_WARNED = threading.Event()


class Fuse(Wrapper):
    strict: bool

    name = "fused"
    stateless = True
    reads_updates = False

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        report = functools.partial(self._report, flow.tree.paths)
        return inner(flow.through(lambda backend: Fused(backend, report))), state

    def _report(self, paths: list[str], members: tuple[int, ...], reason: str | None) -> None:
        if (reasons := _REASONS.get()) is not None:
            reasons.update({at: reasons.get(at) or reason for at in members})
        elif reason and self.strict:
            raise ValueError(
                f"fused(strict=True): {paths[members[0]]!r} has no kernel, because {reason}. "
                "Without `strict`, such a leaf runs through XLA."
            )
        elif reason and reason.startswith(NO_COMPILER) and not _WARNED.is_set():
            _WARNED.set()
            warn(
                f"fused: {reason}, so the optimizer runs through XLA, which is slower. Install GCC "
                "or Clang, or name one in the environment variable CC."
            )


@contextlib.contextmanager
def recording_reasons() -> Iterator[dict[int, str | None]]:
    """Collects, for each position that `fused` sees, why it has no kernel, or else `None`."""
    reasons: dict[int, str | None] = {}
    token = _REASONS.set(reasons)
    try:
        yield reasons
    finally:
        _REASONS.reset(token)


@constructor
def fused(strict: Flag = False) -> Transform:
    """Runs the elementwise work of the stages after it as one kernel for each leaf.

    The kernel is generated from the stages' own code, so a `Rule` of yours gets one too. The state
    is the same as without it, and results agree to the last few bits. It takes effect under `jit`,
    and gains most through `step` with the parameters and the state donated.

    On a CPU it needs a C compiler, and warns once if there is none. What a kernel cannot take, such
    as a matrix rule, runs through XLA as before. `summary` says which leaves those are, and why.

    Args:
        strict: Raise an error for such a leaf instead.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.fused(), gradtx.sgd(0.5, momentum=0.9)), jnp.ones(2)
        >>> step = jax.jit(lambda w, state: tx.step(w, state, w), donate_argnums=(0, 1))
        >>> print(step(w, tx.init(w))[0])
        [0.5 0.5]
    """
    return Fuse(strict)

"""The protocol that users see."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

import jax
import optax

from gradtx._backends.jobs import Backend
from gradtx._chain import driver
from gradtx._chain.program import Link, Program, States
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import blaming
from gradtx._spec.values import Value


class Transform(Value, optax.GradientTransformationExtraArgs):
    """An optimizer or a part of one: a frozen value with pure `init`, `update` and `step`.

    It is a subclass of Optax's pair `(init, update)`, and a pytree without leaves.

    Examples:
        >>> tx, params = gradtx.sgd(0.5), jnp.ones(2)
        >>> params, state = tx.step(jnp.array([1.0, 2.0]), tx.init(params), params)
        >>> print(params)
        [0.5 0. ]
    """

    _shows_stages = True
    """Whether users see its state as the engine has it."""
    _runs_stages = True
    """Whether the engine runs it, as opposed to someone else's code."""
    _is_part = False
    """Whether more stages follow elsewhere, so that `update` must not round to the parameters."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_static(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return tuple.__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Flax and `dataclasses` copy a named tuple by calling its class with its items.
        items = [*args, *(kwargs.get(name) for name in self._fields)]
        owners = [x.__self__ for x in items if inspect.ismethod(x)]
        if len(owners) == 2 and isinstance(owners[0], type(self)) and owners[0] == owners[1]:
            self.__dict__.update(owners[0].__getstate__())
        else:
            super().__init__(*args, **kwargs)

    def init(self, params: PyTree) -> Any:
        """The first state for `params`: a dict by stage name."""
        with blaming(f"{self._title}.init"):
            return driver.init(self._program, params)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        """Turns gradients into updates for `apply_updates`. Returns them and the new state.

        Complex gradients from `jax.grad` must be conjugated first, here and for `step`.
        """
        with blaming(f"{self._title}.update"):
            return self._advance(updates, state, params, extra, apply=False)

    def step(self, grads: PyTree, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """`update` and `apply_updates` in one, and sometimes cheaper. Returns params and state."""
        with blaming(f"{self._title}.step"):
            return self._advance(grads, state, params, extra, apply=True)

    # A tuple cannot hold its own methods. So it is empty, and these make it look like the pair.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.init, self.update))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return (self.init, self.update)[index]

    def __contains__(self, item: object) -> bool:
        return item in (self.init, self.update)

    def _replace(self, **functions: Callable[..., Any]) -> Any:
        return optax.GradientTransformationExtraArgs(*self)._replace(**functions)

    @classmethod
    def _make(cls, functions: Iterable[Any]) -> Any:  # type: ignore[override]
        return optax.GradientTransformationExtraArgs(*functions)

    def __add__(self, other: object) -> NoReturn:
        raise TypeError(f"{self!r} is one transform, and no sequence of them. Use `gradtx.chain`.")

    __radd__ = __mul__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = __add__

    def _links(self) -> tuple[Link, ...]:
        raise NotImplementedError

    def _advance(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        extra: Mapping[str, Any],
        apply: bool,
        backend: Backend | None = None,
    ) -> tuple[PyTree, Any]:
        if apply:
            return driver.step(self._program, grads, state, params, extra, backend)
        return driver.update(self._program, grads, state, params, extra, self._is_part)

    def _by_stage(self, state: Any) -> States:
        """Its state as the engine has it: a dict by stage name."""
        return state

    def _kept(self, state: Any) -> States:
        """`_by_stage`, without the entries that its own state has no room for."""
        return self._by_stage(state)

    def _as_shown(self, states: States, params: PyTree, old: Any = ...) -> Any:
        """The inverse of `_by_stage`, in the containers of `old` if that is given."""
        return states

    @property
    def _title(self) -> str:
        return self.call.name if self.call else type(self).__name__

    @functools.cached_property
    def _program(self) -> Program:
        return Program.of(self._links())

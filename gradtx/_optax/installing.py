"""Making every import of Optax in the process give gradtx's optimizers.

Optax's packages, such as `optax` and `optax.contrib`, are changed in place, so that a module which
has imported one already sees the change. Each private module is replaced by a copy. Optax's own
functions go on calling each other through the originals, which gradtx needs for their states.
"""

import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from gradtx._optax.modules import mirror, replacements
from gradtx._spec.errors import quoted, warn

_DEPTH, _WIDTH = 4, 200  # How far into a global to look for Optax's functions.
_NOT_SEARCHED = {"optax", "gradtx", "jax", "numpy", *sys.stdlib_module_names}
_undo: list[tuple[MutableMapping[str, Any], str, Any]] = []
"""What stood at each place that `install` has changed."""


def install() -> list[str]:
    """Makes every way of importing Optax give gradtx's optimizers, in your libraries too.

    Call it first in your program. Calling it again is harmless, and `uninstall` undoes it.

    Returns:
        The names under which other modules already hold Optax's own functions, as after `from
        optax import adam`. Those stay Optax's, so it also warns of them. An optimizer that has been
        built already stays Optax's too, and only `explain` shows that.
    """
    replaced = replacements()
    if not _undo:
        for name, module in _optax_modules().items():
            _swap(name, module, replaced)
    if holders := sorted(set(_holders())):
        warn(
            f"gradtx.optax.install: {quoted(holders)} took Optax's own functions earlier, and keep "
            "them. Call `install()` before you import those modules, or start the program with "
            "`python -m gradtx.optax`."
        )
    return holders


def uninstall() -> None:
    """Undoes `install`. What has been imported by name or built since then stays gradtx's."""
    while _undo:
        place, name, value = _undo.pop()
        place[name] = value


def _optax_modules() -> dict[str, types.ModuleType]:
    modules = sys.modules.copy().items()
    return {name: x for name, x in modules if x is not None and name.split(".")[0] == "optax"}


def _swap(name: str, module: types.ModuleType, replaced: dict[int, Any]) -> None:
    def put(place: MutableMapping[str, Any], key: str, value: Any) -> None:
        _undo.append((place, key, place[key]))
        place[key] = value

    if hasattr(module, "__path__"):
        for key, x in vars(module).copy().items():
            if id(x) in replaced:
                put(vars(module), key, replaced[id(x)])
    elif (twin := mirror(module, name, replaced)) is not module:
        twin.__spec__, twin.__file__ = module.__spec__, module.__file__
        put(sys.modules, name, twin)
        parent, _, key = name.rpartition(".")
        if vars(sys.modules[parent]).get(key) is module:
            put(vars(sys.modules[parent]), key, twin)


def _holders() -> Iterator[str]:
    """The globals of other modules that hold one of Optax's own functions or private modules."""
    originals = {id(x) for _, _, x in _undo}
    ours = {id(x) for x in replacements().values()}  # They hold Optax's too.

    def holds(x: Any, module: str, depth: int) -> bool:
        if id(x) in originals:
            return True
        inside = _inside(x, module) if depth and id(x) not in ours else ()
        return any(holds(y, module, depth - 1) for y in itertools.islice(inside, _WIDTH))

    for name, module in sys.modules.copy().items():
        if type(module) is types.ModuleType and name.split(".")[0] not in _NOT_SEARCHED:
            names = vars(module).copy()
            names.pop("__builtins__", None)
            yield from (f"{name}.{key}" for key, x in names.items() if holds(x, name, _DEPTH))


def _inside(x: Any, module: str) -> Iterable[Any]:
    """What `x` holds. Only its type is asked, since a lazy object may import at any attribute."""
    kind = type(x)
    if kind is dict:
        return x.copy().values()
    if kind in (list, tuple):
        return tuple(x)
    if kind in (staticmethod, classmethod):
        return [x.__func__]
    if kind is functools.partial:
        return [x.func, x.args, x.keywords]
    if kind is types.FunctionType:
        return [x.__defaults__, x.__kwdefaults__, vars(x).get("__wrapped__")]
    owner = x if issubclass(kind, type) else kind
    if vars(owner).get("__module__") != module:
        return ()
    if issubclass(kind, tuple):
        return tuple.__iter__(x)
    return list(vars(x).values()) if kind.__dictoffset__ else ()

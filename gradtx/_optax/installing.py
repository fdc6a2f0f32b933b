"""Making every import of Optax in the process give gradtx's optimizers.

Optax's packages, such as `optax` and `optax.contrib`, are changed in place, so that a module which
has imported one already sees the change. Each private module is replaced by a copy. Optax's own
functions go on calling each other through the originals, which gradtx needs for their states.
"""

import sys
import types
from collections.abc import Iterator, MutableMapping
from typing import Any

from gradtx._optax.modules import mirror, replacements
from gradtx._spec.errors import quoted, warn

_undo: list[tuple[MutableMapping[str, Any], str, Any]] = []
"""What stood at each place that `install` has changed."""


def install() -> list[str]:
    """Makes every way of importing Optax give gradtx's optimizers, in your libraries too.

    Call it first in your program. Calling it again is harmless, and `uninstall` undoes it.

    Returns:
        The names under which other modules already hold Optax's own functions, as after `from
        optax import adam`. Those stay Optax's, so it also warns of them.
    """
    replaced = replacements()
    if not _undo:
        for name, module in _optax_modules().items():
            _swap(name, module, replaced)
    if holders := sorted(set(_holders(replaced))):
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


def _holders(replaced: dict[int, Any]) -> Iterator[str]:
    originals = {*replaced, *(id(x) for _, _, x in _undo)}  # The private modules are among these.
    for name, module in sys.modules.copy().items():
        if name.split(".")[0] not in ("optax", "gradtx") and type(module) is types.ModuleType:
            for key, x in vars(module).copy().items():
                if any(id(held) in originals for held in _held_by(x, name)):
                    yield f"{name}.{key}"


def _held_by(x: Any, module: str) -> Iterator[Any]:
    """A module's global, and what a table, a function's defaults or one of its classes hold."""
    yield x
    if type(x) is dict:
        yield from x.copy().values()
    elif type(x) is types.FunctionType:
        yield from (*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values())
    elif issubclass(type(x), type) and vars(x).get("__module__") == module:
        for member in vars(x).values():
            if not issubclass(type(member), type):
                yield from _held_by(member, module)

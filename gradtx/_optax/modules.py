"""Modules that have all of Optax's names, with ours in the places of those that we implement."""

import functools
import sys
import types
from typing import Any

import optax

from gradtx._optax import combinators, original, updates
from gradtx._optax.constructors import constructors
from gradtx._optax.injection import inject_hyperparams, inject_stateful_hyperparams
from gradtx._spec.errors import quoted, warn

KNOWN_VERSIONS = {"0.2.8": ("yogi", "scale_by_yogi"), "0.2.9": ()}
"""The versions that have been tested against our formulas, and the names in which they differ."""


@functools.cache
def replacements() -> dict[int, Any]:
    """Our functions, by the `id` of the ones that they replace."""
    # These two know nothing of what they join, and let gradtx's own stages govern it.
    found: dict[object, object] = {
        original.chain: combinators.chain,
        original.named_chain: combinators.named_chain,
    }
    found[original.apply_updates] = updates.apply_updates
    found[original.incremental_update] = updates.incremental_update
    if optax.__version__ in KNOWN_VERSIONS:
        found |= constructors(without=KNOWN_VERSIONS[optax.__version__]) | {
            original.MultiSteps: combinators.MultiSteps,
            original.apply_if_finite: combinators.apply_if_finite,
            original.schedule_free: combinators.schedule_free,
            original.freeze: combinators.freeze,
            original.inject_hyperparams: inject_hyperparams,
            original.inject_stateful_hyperparams: inject_stateful_hyperparams,
            original.selective_transform: combinators.selective_transform,
            original.masked: combinators.masked,
            original.partition: combinators.partition,
        }
    else:
        warn(
            f"gradtx.optax knows the states of Optax {quoted(KNOWN_VERSIONS)}, but "
            f"{optax.__version__} is installed. So Optax's own optimizers run, at Optax's speed. "
            f"For gradtx's, upgrade gradtx or install optax=={list(KNOWN_VERSIONS)[-1]}."
        )
    return {id(theirs): ours for theirs, ours in found.items()}


def mirror(module: types.ModuleType, name: str, replaced: dict[int, Any]) -> types.ModuleType:
    """A module like `module`, or `module` itself if it has nothing to replace."""
    if not any(id(x) in replaced for x in vars(module).values()):
        return module
    twin = types.ModuleType(name, module.__doc__)
    fill(vars(twin), module, replaced)
    if hasattr(module, "__path__"):
        twin.__path__ = []
    return twin


def fill(namespace: dict[str, Any], module: types.ModuleType, replaced: dict[int, Any]) -> None:
    for name, x in vars(module).items():
        # The last two are how Optax serves deprecated names, and lists the public ones.
        if not name.startswith("__") or name in ("__version__", "__getattr__", "__all__"):
            namespace[name] = replaced.get(id(x), x)


def stand_in_for_optax(package: types.ModuleType) -> None:
    """Gives `package` Optax's names, and makes each of Optax's submodules importable from it."""
    replaced = replacements()
    fill(vars(package), optax, replaced)
    for name, module in list(sys.modules.items()):
        if name.startswith("optax.") and module is not None:
            path = name.removeprefix("optax.")
            is_public = "." not in path and not path.startswith("_")
            alias = f"{package.__name__}.{path}"
            sys.modules[alias] = mirror(module, alias, replaced)
            if is_public:
                vars(package)[path] = sys.modules[alias]

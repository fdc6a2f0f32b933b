"""Lets pickles from earlier releases find the private modules and classes that they name."""

import functools
import sys
import types
from typing import Any

import optax

from gradtx._chain import applying, driver
from gradtx._optimizers import matrices, muon
from gradtx._optimizers.missed_weights import MuonLabels
from gradtx._transforms import decay

# For each module or package that is gone, the packages that now hold what it had.
_MOVED = {
    "_core": ("_spec", "_storage", "_chain"),
    "_state": ("_inspect", "_checkpoint", "_convert", "_config"),
    "_curves": ("_schedules",),
    "_schedule": ("_schedules",),
    "_row_grad": ("_autodiff",),
}
_SUBMODULES = {
    "_core": "chain driver foreign program rows rule selectors slots transform values",
    "_state": "checkpoints config_reader config_writer evaluation exchange metrics optax_states "
    "shardings summary torch_states weights",
}


def register_old_names() -> None:
    for old, packages in _MOVED.items():
        for suffix in ["", *(f".{name}" for name in _SUBMODULES.get(old, "").split())]:
            module = types.ModuleType(f"gradtx.{old}{suffix}")
            vars(module).update(__getattr__=functools.partial(_find, packages), __path__=[])
            sys.modules[module.__name__] = module
    sys.modules["gradtx._chain.aliases"] = optax  # A state may hold its `EmptyState`.
    vars(driver)["apply_updates"] = applying.apply_updates
    vars(decay)["Shrink"] = decay.DecoupledDecay
    vars(muon)["ScaleByShape"] = muon.ConsistentRms
    vars(matrices)["MuonLabels"] = MuonLabels


def _find(packages: tuple[str, ...], name: str) -> Any:
    prefixes = tuple(f"gradtx.{package}." for package in packages)
    for module_name, module in list(sys.modules.items()):
        found = vars(module).get(name) if module_name.startswith(prefixes) else None
        if getattr(found, "__module__", None) == module_name and not name.startswith("__"):
            return found
    raise AttributeError(name)

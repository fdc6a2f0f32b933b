"""Python runs this at its start, under `python -m gradtx.optax`. It must not import JAX."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class SwapAfterImport:
    """Finds `optax` as Python would, and calls `install` as soon as that has been imported."""

    def find_spec(self, name: str, *rest: Any) -> Any:
        if name != "optax":
            return None
        others = (x.find_spec(name, *rest) for x in sys.meta_path if x is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_swap(module: ModuleType) -> None:
                run(module)
                importlib.import_module("gradtx.optax").install()

            spec.loader.exec_module = run_and_swap
        return spec


def run_hidden_sitecustomize() -> None:
    """The installation may have a module of this name too."""
    sys.path[:] = [x for x in sys.path if os.path.abspath(x) != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, SwapAfterImport())
run_hidden_sitecustomize()

import ast
import subprocess
import sys
from pathlib import Path

import gradtx

# Each layer may import from itself and from those before it.
LAYERS = ["_core", "_curves", "_schedule", "schedules", "_row_grad"]
LAYERS += ["_transforms", "_optimizers", "_wrappers", "_state", "__init__"]


def test_importing_starts_no_back_end_and_loads_no_framework():
    code = """
import sys, gradtx, jax
assert not {"optax", "flax", "torch", "equinox"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_imports_point_one_way():
    package = Path(gradtx.__file__).parent
    for file in package.rglob("*.py"):
        own = LAYERS.index(file.relative_to(package).with_suffix("").parts[0])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gradtx"):
                for alias in node.names:
                    layer = f"{node.module}.{alias.name}".split(".")[1]
                    assert LAYERS.index(layer) <= own, f"{file.name} imports {node.module}"


def test_every_public_name_is_documented():
    assert [name for name in gradtx.__all__ if not getattr(gradtx, name).__doc__] == []

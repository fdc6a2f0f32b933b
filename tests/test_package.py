"""The package's structure: who may import whom, and who may steer a compiler."""

import ast
import graphlib
import re
import subprocess
import sys
import typing
from pathlib import Path

import gradtx

PACKAGE = Path(gradtx.__file__).parent
CORE = ["_spec", "_backends", "_storage", "_chain"]
# Each layer may import from itself and from those before it.
LAYERS = [*CORE, "_schedules", "_transforms", "_optimizers", "_wrappers", "_inspect"]
LAYERS += ["_autodiff", "_checkpoint", "_convert", "_config", "_optax", "_flax", "_legacy"]
LAYERS += ["schedules", "optax", "flax", "__init__"]


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts)


TREES = {name_of(file): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}


def imports_of(tree):
    """The package's modules that a module imports, wherever in it the statement stands."""
    typing_only = [x for x in tree.body if ast.unparse(x).startswith("if TYPE_CHECKING")]
    skipped = [statement for x in typing_only for statement in x.body]
    for node in (node for node in ast.walk(tree) if node not in skipped):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "gradtx":
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("gradtx.")
                yield name if name in TREES else name.rpartition(".")[0] or "__init__"
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("gradtx") for alias in node.names)


IMPORTS = {name: set(imports_of(tree)) for name, tree in TREES.items()}


def code_of(name):
    """A module without its comments and docstrings."""
    tree = ast.parse(ast.unparse(TREES[name]))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return ast.unparse(tree)


def test_importing_starts_no_back_end_and_loads_no_framework():
    code = """
import sys, gradtx, jax
assert not {"flax", "torch", "equinox"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_imports_point_one_way():
    for name, imported in IMPORTS.items():
        own = LAYERS.index(name.split(".")[0])
        assert [x for x in imported if LAYERS.index(x.split(".")[0]) > own] == [], name


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) >= len(TREES)


def test_no_wrapper_imports_another_feature():
    for name in (name for name in TREES if name.startswith("_wrappers.")):
        others = [x for x in IMPORTS[name] if x.split(".")[0] not in CORE]
        others = [x for x in others if not x.startswith("_wrappers.shared.")]
        # The replicas exchange stacks, and the table of conflicts is where features meet.
        allowed = ["_wrappers.packing"] if name == "_wrappers.data_parallel" else []
        assert others == allowed or name == "_wrappers.conflicts", name


def test_the_core_names_no_feature():
    features = [
        name
        for name in gradtx.__all__
        if getattr(getattr(gradtx, name), "__module__", "").startswith("gradtx._wrappers")
    ]
    # Messages may send the user to these. `masked` is also a method of a leaf.
    in_messages = {"count_per_leaf", "data_parallel", "freeze", "lazy_rows", "master_weights"}
    features = [x for x in features if x not in in_messages | {"masked"}]
    pattern = re.compile(rf"\b({'|'.join(features)}|weight|accumulated)\b")
    assert len(features) > 10
    for name in (name for name in TREES if name.split(".")[0] in CORE):
        assert pattern.findall(code_of(name)) == [], name


def test_only_back_ends_steer_a_compiler():
    pattern = re.compile(r"optimization_barrier|platform_dependent|default_backend|jax\.ffi|pallas")
    assert {name.split(".")[0] for name in TREES if pattern.search(code_of(name))} == {"_backends"}


def test_every_public_name_is_documented():
    # An alias such as `Callable[...]` cannot have a docstring.
    names = [name for name in gradtx.__all__ if not typing.get_origin(getattr(gradtx, name))]
    assert [name for name in names if not getattr(gradtx, name).__doc__] == []


def test_only_one_module_knows_what_differs_between_versions_of_jax():
    pattern = re.compile(r"jax\.__version|hasattr\(_?(jax|lax)\b|\b(pcast|manual_axis_type)\b")
    unpromised = re.compile("axis_context|remat2|NamedAxisEffect|call_wrapped|pvary")
    assert [name for name in TREES if unpromised.search(code_of(name))] == ["_spec.compat"]
    assert [name for name in TREES if pattern.search(code_of(name))] == ["_spec.compat"]


def test_nothing_reads_a_frame_or_touches_the_garbage_collector():
    pattern = re.compile(r"_getframe|currentframe|inspect\.stack|\bgc\b|def __class__")
    assert [name for name in TREES if pattern.search(code_of(name))] == []

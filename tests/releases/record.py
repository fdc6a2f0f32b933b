"""Records what a release promises and what it stores. Later code is tested against the result.

With the release unpacked in RELEASE, run this from the repository's root:

    PYTHONPATH=RELEASE:. python -P -m tests.releases.record

It writes the folder `tests/releases/VERSION`, from that version's module in `releases.py`. Never
record a release with later code.
"""

import contextlib
import gzip
import json
import pickle
import shutil
from pathlib import Path

import flax.serialization
import numpy as np
import orbax.checkpoint as ocp

import gradtx
import tests.conftest  # noqa: F401  It sets the tests' compiler options.
from gradtx._spec.values import CONSTRUCTORS, Value
from tests.releases import chains, interface
from tests.releases.chains import STEPS_AFTER, STEPS_BEFORE, arrays_by_path
from tests.releases.releases import RELEASES, values_of

HERE = Path(__file__).resolve().parent


def check_coverage():
    """Every constructor must have built some part of what some release has recorded."""
    calls = set()

    def visit(x):
        if isinstance(x, Value):
            if x.call:
                calls.update([x.call.name, getattr(x.call.maker, "name", None)])
                visit([x.call.args, x.call.kwargs])
            visit(x.fields())
        elif isinstance(x, dict | list | tuple):
            for part in x.values() if isinstance(x, dict) else x:
                visit(part)

    visit([values_of(module) for module in RELEASES.values()])
    assert calls >= set(CONSTRUCTORS), f"Nothing is built by {set(CONSTRUCTORS) - calls}."


def record_run(name, run, folder):
    """Returns the state in the middle of the run, and the arrays that later code must match."""
    params, state = chains.train(run, run.params, chains.init(run), range(STEPS_BEFORE))
    gradtx.save_state(folder / f"{name}.safetensors", run.tx, state, params)
    later = chains.train(run, params, state, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))
    trees = {"params": params, "state": state, "next_params": later[0], "next_state": later[1]}
    return state, {key: arrays_by_path(tree) for key, tree in trees.items()}


def write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_orbax(path, states):
    """One checkpoint for all states, zipped because it is dozens of files of repetitive text."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, states)
    (path / "commit_success.txt").write_text("")  # It named the folder on this machine.
    shutil.make_archive(path, "zip", path)
    shutil.rmtree(path)


def main():
    assert HERE.parents[1] not in Path(gradtx.__file__).resolve().parents, __doc__
    module = RELEASES[gradtx.__version__]
    runs, schedules, values = module.runs(), module.schedules(), values_of(module)
    check_coverage()

    folder = HERE / gradtx.__version__
    folder.mkdir()
    write_json(folder / "interface.json", interface.describe())
    configs = {}
    for name, value in values.items():
        with contextlib.suppress(ValueError):  # A user's own code has no config.
            configs[name] = gradtx.to_config(value)
    write_json(folder / "configs.json", configs)

    states, expected = {}, {}
    for name, run in runs.items():
        states[name], expected[name] = record_run(name, run, folder)
    expected["schedules"] = {name: np.asarray(f(np.arange(12))) for name, f in schedules.items()}
    write_orbax(folder / "orbax", states)

    # One pickle for each object, so that a test fails only for the object that it is about.
    values |= {"Rows": chains.rows()}
    pickles = {
        "values": {name: pickle.dumps(value) for name, value in values.items()},
        "states": {name: pickle.dumps(state) for name, state in states.items()},
    }
    flax_bytes = {k: flax.serialization.to_bytes(chains.for_flax(x)) for k, x in states.items()}
    stored = {"pickles": pickles, "flax": flax_bytes, "expected": expected}
    packed = flax.serialization.msgpack_serialize(stored)
    (folder / "stored.msgpack.gz").write_bytes(gzip.compress(packed, mtime=0))


if __name__ == "__main__":
    main()

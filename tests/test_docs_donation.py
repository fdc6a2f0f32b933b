"""Every compiled train step in the manual writes each array into its own old buffer."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gradtx
from gradtx._chain import driver
from tests.donation import buffers
from tests.test_docs import PAGES, snippets


class Watcher:
    """Checks each call of a compiled function in which an optimizer runs.

    A result's own argument is the one whose path ends most like its own. It is at that argument's
    address only if the compiled program pairs the two, and the buffer was really given up.
    """

    def __init__(self, monkeypatch):
        self.steps, self.copied = 0, []
        self._optimizer_calls, self._is_inside = 0, False
        run = driver._run

        def counted(*args):
            self._optimizer_calls += 1
            return run(*args)

        monkeypatch.setattr(driver, "_run", counted)
        for module, name in (jax, "jit"), (jax, "pmap"), (nnx, "jit"), (eqx, "filter_jit"):
            monkeypatch.setattr(module, name, self._watching(getattr(module, name)))

    def _watching(self, compiler):
        def compile_(function=None, *args, **options):
            if function is None:
                return functools.partial(compile_, **options)
            return Watched(self, compiler(function, *args, **options))

        return compile_

    def call(self, watched, args, kwargs):
        if self._is_inside:
            return watched.function(*args, **kwargs)
        before, calls = arrays_in(args), self._optimizer_calls
        self._is_inside = True
        try:
            results = watched.function(*args, **kwargs)
        finally:
            self._is_inside = False
        watched.is_step |= self._optimizer_calls > calls
        if watched.is_step:
            changed_in_place = [x for x in args if isinstance(x, nnx.Module | nnx.Optimizer)]
            self._check(before, arrays_in(changed_in_place or results))
        return results

    def _check(self, before, after):
        self.steps += 1
        assert after, "The step returns no array."
        for path, (shape, addresses) in after.items():
            likeness = {old: shared_end(old, path) for old in before if before[old][0] == shape}
            own = [old for old in likeness if likeness[old] == max(likeness.values())]
            if addresses not in [before[old][1] for old in own]:
                self.copied.append(jax.tree_util.keystr(path))


class Watched:
    def __init__(self, watcher, function):
        self.watcher, self.function, self.is_step = watcher, function, False

    def __call__(self, *args, **kwargs):
        return self.watcher.call(self, args, kwargs)

    def __getattr__(self, name):
        return getattr(self.function, name)


def arrays_in(tree):
    """By path, the shape and the addresses of each array that is not a scalar."""
    leaves = dict(jax.tree.leaves_with_path(tree))
    if any(isinstance(x, jax.core.Tracer) for x in leaves.values()):
        return {}
    found = {path: (leaves[path].shape, addresses) for path, addresses in buffers(tree).items()}
    return {path: x for path, x in found.items() if leaves[path].addressable_data(0).size > 1}


def shared_end(first, second):
    """How many keys two paths share at their ends, apart from the argument's or result's place."""
    count = 0
    for x, y in zip(reversed(first[1:]), reversed(second[1:]), strict=False):
        if x != y:
            break
        count += 1
    return count + (first[1:] == second[1:])


def has_compiled_step(page):
    code = "".join(snippets(page))
    return "step" in code and any(word in code for word in ("jit", "pmap"))


@pytest.mark.mostly_swept("index.md", "memory.md")
@pytest.mark.parametrize("page", list(filter(has_compiled_step, PAGES)), ids=lambda x: x.name)
def test_the_steps_of_a_page_copy_nothing(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    watcher, namespace = Watcher(monkeypatch), {"__name__": __name__}
    for n, snippet in enumerate(snippets(page), 1):
        exec(compile(snippet, f"{page.name}, snippet {n}", "exec"), namespace)
        assert not watcher.copied, f"Snippet {n} copies {sorted(set(watcher.copied))}."
    assert watcher.steps > 0


@pytest.mark.parametrize("way", ["in_order", "undonated", "state_first", "aux_first"])
def test_the_check_sees_copies(way, monkeypatch):
    def in_order(params, state):
        return tx.step(params, state, params)

    watcher, tx = Watcher(monkeypatch), gradtx.adam(0.1)
    params, grads = {"w": jnp.ones(4)}, {"w": np.ones(4, np.float32)}
    state = tx.init(params)
    if way == "state_first":
        jax.jit(tx.step, donate_argnums=(1, 2))(grads, state, params)
    elif way == "aux_first":
        step = gradtx.value_and_step(lambda p: (p["w"].sum(), {"aux": 2 * p["w"]}), tx, True)
        jax.jit(step, donate_argnums=(0, 1))(params, state)
    else:
        jax.jit(in_order, donate_argnums=(0, 1) if way == "in_order" else ())(params, state)
    assert watcher.steps == 1
    assert len(watcher.copied) == (0 if way == "in_order" else 3)  # The weight and two slots.

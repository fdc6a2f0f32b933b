"""The compiler's figures in `explain`. Other files test its sentences."""

import copy
import json
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradtx
from tests.autodiff.models import plain_step
from tests.versions import listening

TX = gradtx.sgd(0.1, 0.9)
STACK = jax.ShapeDtypeStruct((16, 64, 64), jnp.float32)
SIZE, X = 4 * STACK.size, np.ones((2, 64), np.float32)


def loss(stack, x):
    return jnp.sum(lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, stack)[0])


def test_the_figures_are_the_compilers():
    def compiled_bytes(jitted):
        memory = jitted.lower(STACK, state, X).compile().memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results

    step, state = gradtx.value_and_step(loss, TX), jax.eval_shape(TX.init, STACK)
    found = step.explain(STACK, state, X)
    assert found.bytes == compiled_bytes(step.jit())
    plain = jax.jit(plain_step(loss, TX), donate_argnums=(0, 1))
    assert found.plain_bytes == pytest.approx(compiled_bytes(plain), rel=1e-3)
    assert 2 * SIZE < found.bytes < 2.5 * SIZE < 3 * SIZE < found.plain_bytes

    sentence, _, ours, theirs = str(found).splitlines()
    assert sentence == f"params: {found['']}"
    assert ours.split() == ["value_and_step", f"{found.bytes:,}", "bytes"]
    assert theirs.split()[-2] == f"{found.plain_bytes:,}"


def test_it_is_a_dict_that_compiles_only_when_asked_and_holds_no_array():
    def with_aux(w, note):
        return jnp.sum(w), (jnp.outer(w, w), note)

    w, compiles = jnp.ones(100), []
    step, state, alive = gradtx.value_and_step(with_aux, TX, True), TX.init(w), weakref.ref(w)
    with listening(lambda event, *_, **__: compiles.append("backend_compile" in event)):
        found = step.explain(w, state, "a note")
        del w
        sentences = {"": "released as soon as it is computed"}
        assert found == json.loads(json.dumps(found)) == sentences
        assert pickle.loads(pickle.dumps(found)) == copy.deepcopy(found) == sentences
        assert repr(found) == repr(sentences)
        assert sum(compiles) == 0
        assert alive() is None
        assert found.bytes > 4 * 100**2  # The aux is a result that reuses no argument.
        assert f"{found.plain_bytes:,}" in str(found)
        assert sum(compiles) == 2


def test_a_figure_is_for_one_device_of_the_mesh_that_was_set():
    def constrained(w):
        return jnp.sum(lax.with_sharding_constraint(w, jax.P("x")) ** 2)

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    w = jax.device_put(np.ones(4096, np.float32), jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        found = gradtx.value_and_step(constrained, TX).explain(w, TX.init(w))
    assert 2 * w.nbytes / 4 < found.bytes < w.nbytes


def test_inside_a_map_there_are_no_figures():
    tx, found = gradtx.chain(gradtx.data_parallel("i"), TX), []

    def explain(w):
        found.append(gradtx.value_and_step(jnp.sum, tx).explain(w, tx.init(w)))
        return w

    jax.eval_shape(jax.pmap(explain, "i"), np.ones((2, 3), np.float32))
    assert found[0].bytes is found[0].plain_bytes is None
    assert "released" in str(found[0])
    assert "not measured: nothing can be compiled inside a map" in str(found[0])

"""Whether `fused` can build its kernels here, and how long the first build takes."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import gradtx
from benchmarks.harness import Contender, optimizer, through_step
from benchmarks.workloads import PyTree

NO_COMPILER = "there is no working C compiler"


def can_build() -> bool:
    tx, weights = gradtx.chain(gradtx.fused(strict=True), gradtx.sgd(1.0)), jnp.ones(2)
    try:
        jax.jit(through_step(tx)).lower(weights, tx.init(weights), weights)
    except ValueError as error:
        if NO_COMPILER in str(error):
            return False
        raise
    return True


class FirstBuild(Contender):
    """Compiles `tx.step` with an empty cache of kernels, and does not run it.

    A process keeps the kernels that it has loaded, so each sample is taken in a new one.
    """

    def __init__(self, tx: Any, shapes: PyTree) -> None:
        super().__init__(through_step(tx), shapes, jax.eval_shape(tx.init, shapes), ())
        self._tx = tx

    def compile(self) -> float:
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
            return pool.submit(_compile, self._tx, self.params, cache).result()


def _compile(tx: Any, shapes: PyTree, cache: str) -> float:
    os.environ["GRADTX_CACHE_DIR"] = cache
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(jnp.negative).lower(1.0).compile()  # Starting XLA is no part of the build.
    return optimizer(through_step(tx), tx, shapes, [shapes]).compile()

"""GCC vectorises every loop of a CPU kernel. A loop that it gives up on is several times slower."""

import re
import subprocess
from pathlib import Path

import jax
import pytest

import gradtx
from gradtx._backends.cpu import build, calls
from tests.backends.test_fused import MAIN, PRECISIONS, problem
from tests.cases import CASES, EXTRA
from tests.kernels import stepper


@pytest.fixture
def scalar_loops(monkeypatch, tmp_path):
    """Gives the C of the loops that are not vectorised, for each kernel of a step."""
    compiler = build.find_compiler()
    if "__clang__" in compiler.fingerprint or "__AVX2__" not in compiler.fingerprint:
        pytest.skip("It reads GCC's report, and some instructions have no vector form before AVX2.")

    def of_source(source):
        code = tmp_path / "kernel.c"
        code.write_text(source)
        includes = f"-I{Path(build.__file__).parent}", f"-I{jax.ffi.include_dir()}"
        options = "-fopt-info-vec-optimized", "-S", "-o", tmp_path / "kernel.s"
        command = [*compiler.command, *includes, *options, code]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        done = {int(n) for n in re.findall(r"kernel\.c:(\d+):\d+: optimized: loop vec", report)}
        loops = re.finditer(r"FOR_EACH_ELEMENT \{.*?\}", source, re.DOTALL)
        return [x[0] for x in loops if source.count("\n", 0, x.start()) + 1 not in done]

    def of_step(tx, dtype, use_step=True, **extra):
        sources = set()
        monkeypatch.setattr(calls, "registered", lambda x: sources.add(x) or build.registered(x))
        tx, params = gradtx.chain(gradtx.fused(), tx), problem(dtype)[0]
        jax.jit(stepper(tx, use_step, **extra)).lower(params, tx.init(params), params)
        return list(map(of_source, sources))

    return of_step


@pytest.mark.mostly_swept("master 32-True")
@pytest.mark.parametrize("use_step", [True, False])
@pytest.mark.parametrize("name", PRECISIONS)
def test_every_precision(name, use_step, scalar_loops):
    dtype, front = PRECISIONS[name]
    kernels = scalar_loops(gradtx.chain(gradtx.skip_nonfinite(), front, MAIN), dtype, use_step)
    assert kernels and not any(kernels)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_every_stage(name, scalar_loops):
    assert not any(scalar_loops(CASES[name], "bfloat16", **EXTRA))

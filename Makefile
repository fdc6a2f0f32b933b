# Each target makes the virtual environment that it needs. Only Python 3.11+ and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n logical --maxprocesses 16 --dist worksteal
ACCELERATORS := .venv-accelerators

.PHONY: demo test test-optimized sweep lint docs bench bench-accelerators bench-memory
.PHONY: bench-memory-cpu check-device

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not sweep" $(ARGS)

# The other targets compile without optimisation, which is quicker. But the rounding code and the
# kernels have to withstand the optimiser, so their tests run with XLA's defaults too.
OPTIMIZED = tests/backends/test_fused.py tests/backends/test_fused_arithmetic.py \
	$(shell grep -rlF --include='test_*.py' pytest.mark.optimized tests)

test-optimized: $(VENV)/.test
	GRADTX_TEST_OPTIMIZED=1 $(PYTEST) -m "optimized or not sweep" $(OPTIMIZED) $(ARGS)

sweep: $(VENV)/.test
	$(PYTEST) -m "sweep and not optimized" $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.examples
	$(BIN)/python -m benchmarks suite $(ARGS)

# The TPU and GPU compilers take about 5 GB, so they get an environment of their own.
bench-accelerators:
	$(MAKE) VENV=$(ACCELERATORS) $(ACCELERATORS)/.accelerators
	$(ACCELERATORS)/bin/python -m benchmarks accelerators $(ARGS)
	$(ACCELERATORS)/bin/python -m benchmarks whole_step tpu
	$(ACCELERATORS)/bin/python -m benchmarks offload tpu

bench-memory: bench-memory-cpu
	$(MAKE) VENV=$(ACCELERATORS) $(ACCELERATORS)/.h100
	$(ACCELERATORS)/bin/python -m benchmarks whole_step cpu h100
	$(ACCELERATORS)/bin/python -m benchmarks offload gpu
	$(ACCELERATORS)/bin/python -m benchmarks memory h100_bars h100 h100_mesh

# Compiling uses one core, so the two parts run side by side.
bench-memory-cpu: $(VENV)/.test
	$(BIN)/python -m benchmarks memory cpu & \
	$(BIN)/python -m benchmarks memory cpu_mesh; mesh=$$?; wait $$! && exit $$mesh

# This one alone makes no environment: it has to run on your own JAX, built for your accelerator.
check-device:
	@$(PYTHON) -m device_check $(ARGS)

# A stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
RAY_VENV := .venv-ray
# Pinned here and not in the package: an unpinned torch, or uv, may pull several GB of CUDA.
TORCH := torch==2.13.0

.PHONY: demo test test-slow test-long long-pytest long-catalogue test-cuda test-cuda-long test-ray gpu-check lint replay race

demo: $(VENV)/installed
	$(BIN)/python examples/embed_sentences.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not long"

# The tests that `make test` leaves out, at the same sample counts.
test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m long

# Every test with far more samples, and the whole operator catalogue. The catalogue runs beside pytest at the lowest
# priority, so it takes the cores that pytest leaves idle without slowing the tests that have time limits.
test-long: $(VENV)/installed
	$(MAKE) -j 2 --keep-going long-pytest long-catalogue

long-pytest: $(VENV)/installed
	TENSORGLASS_LONG_TESTS=1 $(BIN)/python -m pytest -v -n 2 --dist worksteal --durations 20

# CATALOGUE=--update records the verdicts, where otherwise they are compared.
long-catalogue: $(VENV)/installed
	nice -n 19 $(BIN)/python tests/support/catalogue.py --sweep long $(CATALOGUE)

# Triton decides when it is imported whether it interprets, so its compiler needs a run of its own.
test-cuda: $(VENV)/cuda
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal tests/backends/cuda
	$(BIN)/python -m pytest -q -n 2 --dist worksteal tests/backends/cuda/test_cuda_cubins.py

test-cuda-long:
	TENSORGLASS_LONG_TESTS=1 $(MAKE) test-cuda

# Ray listens on every interface, so it gets a network namespace that has only loopback. That needs Linux and iproute2.
test-ray: $(RAY_VENV)/installed
	RAY_USAGE_STATS_ENABLED=0 unshare --map-root-user --net sh -c \
		'ip link set lo up && timeout 600 $(RAY_VENV)/bin/python -m pytest -q -s tests/ray'

# PARTS="tests soak" runs only those.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(PARTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compares what the working tree generates with what the commit BASE does.
BASE ?= HEAD
replay: $(VENV)/cuda
	$(BIN)/python -m tools.replay $(BASE)

race: $(VENV)/installed
	$(BIN)/pip install -q $(TORCH) -e ".[peers]"
	$(BIN)/python benchmarks/yardstick/race.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -e ".[transformers,onnx,serve,dev]"
	touch $@

# Ray has an environment of its own, since uvicorn would use the event loop and the parser that come with it.
$(RAY_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/pip install -q $(TORCH)
	$(RAY_VENV)/bin/pip install -q $(TORCH) -e ".[transformers,ray]" pytest hypothesis openai
	touch $@

# Without their dependencies, which are gigabytes of CUDA that nothing here runs.
$(VENV)/cuda: $(VENV)/installed
	$(BIN)/pip install -q --no-deps triton cupti-python cuda-bindings cuda-pathfinder pyelftools
	touch $@

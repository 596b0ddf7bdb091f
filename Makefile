PYTHON ?= python3
WORKERS ?= auto
BIN := .venv/bin
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py

.PHONY: install demo test test-quick rehearse test-cpp test-gpu lint

install: .venv/installed

# torch comes first and alone, so that no other package's range chooses its version.
.venv/installed: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/wcacl train

# One thread a worker, or they would spin for each other's cores. Tests of threading set their own number.
# A GPU is hidden: these tests compare runs bit for bit, and it adds in no fixed order.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest \
	--numprocesses $(WORKERS) --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test: install test-cpp
	$(PYTEST) --ignore tests/rehearsal

QUICK := tests/test_architecture.py tests/test_docs.py tests/cli/test_bad_input.py tests/stored \
	$(patsubst %,tests/data/test_%.py,tables sequencer) \
	$(patsubst %,tests/training/test_%.py,loss_curve meta) \
	$(patsubst %,tests/kinds/test_%.py,sentence_kinds tagging) \
	$(patsubst %,tests/model/test_%.py,heads passes) \
	$(patsubst %,tests/ops/test_%.py,blend elementwise optimizer reptile stock_layers) \
	$(patsubst %,tests/sampling/test_%.py,curriculum strategies) \
	tests/distributed/test_order.py tests/integrations/test_loader.py

test-quick: install
	HF_HUB_OFFLINE=1 $(PYTEST) $(QUICK) --deselect tests/test_docs.py::test_the_tutorial

# Triton has a folder of its own: PyTorch imports it wherever it finds it, which would slow every other test.
.venv/triton: constraints.txt | install
	$(BIN)/pip install --quiet --upgrade --no-deps --constraint constraints.txt --target $@ triton
	touch $@

rehearse: install .venv/triton
	PYTHONPATH=$(abspath .venv/triton) $(PYTEST) tests/rehearsal

test-cpp: install
	$(BIN)/cmake -S . -B build/tests -GNinja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN)/ninja) -DWCACL_TESTS=ON -DWCACL_WERROR=ON
	$(BIN)/cmake --build build/tests
	$(BIN)/ctest --test-dir build/tests --output-on-failure --no-tests=error

# GPU nodes often have no network, so this installs nothing: it uses .venv, or else the Python at hand.
GPU_PYTHON := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
test-gpu:
	PATH="$(abspath $(BIN)):$$PATH" WCACL_REQUIRE_CUDA=1 $(GPU_PYTHON) setup.py --quiet build_ext --inplace
	$(GPU_PYTHON) -m bench.gpu --all

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

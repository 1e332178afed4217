# Every target sets up what it needs, inside this folder.
PYTHON ?= python3
TORCH = torch==2.13.0
BIN = .venv/bin
PIP = pip install --quiet --disable-pip-version-check --no-compile
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
WEED = $(or $(shell command -v weed),.tools/seaweedfs/bin/weed)
# Bytecode is cached at first use, and the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all setup lint torture bench test-gpu bench-gpu

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: SELECT = -m 'not slow'
test test-all: setup lint
	$(BIN)/pytest -q -n 2 --dist loadgroup $(SELECT)
	.venv-floor/bin/pytest -q -n 2 --floor $(SELECT)

setup: .venv/.dev .venv-floor/.dev $(WEED) .tools/triton/.done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

torture: .venv/.dev
	$(BIN)/python -m tests.torture

bench: .venv-bench/.dev
	.venv-bench/bin/python -m benchmarks $(ONLY)

# These two install nothing: they use $(PYTHON) with the packages that it has. DEVICE=cpu rehearses them.
DEVICE ?= cuda
JOBS ?= 4
OWN_PYTHON = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

test-gpu:
	DEVICE=$(DEVICE) $(OWN_PYTHON) -m pytest -q -ra -n $(JOBS) --confcutdir tests/gpu tests/gpu $(if $(ONLY),-k '$(ONLY)')

bench-gpu:
	$(OWN_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(if $(BASELINE),--baseline '$(BASELINE)') $(ONLY)

# torch goes in first and alone: a package that asks for any torch would fetch a build of several gigabytes.
%/.torch:
	$(PYTHON) -m venv $*
	$*/bin/$(PIP) $(TORCH)
	touch $@

.venv/.demo: .venv/.torch pyproject.toml
	$(BIN)/$(PIP) $(TORCH) -e '.[gymnasium,report]'
	touch $@

.venv/.dev: .venv/.torch pyproject.toml requirements-dev.txt requirements-unpinned.txt
	$(BIN)/$(PIP) -r requirements-dev.txt
	$(BIN)/$(PIP) --no-deps -r requirements-unpinned.txt
	touch $@

.venv-bench/.dev: .venv-bench/.torch pyproject.toml benchmarks/requirements.txt
	.venv-bench/bin/$(PIP) -r benchmarks/requirements.txt
	touch $@

.venv-floor/.dev: .venv-floor/.torch pyproject.toml requirements-floor.txt
	.venv-floor/bin/$(PIP) -r requirements-floor.txt
	.venv-floor/bin/$(PIP) --no-deps --ignore-requires-python mlagents==1.1.0 mlagents-envs==1.1.0 DI-engine==0.5.3
	touch $@

# Outside the environment, where torch would import it in every test. Only the kernel's tests put it on their path.
.tools/triton/.done: | .venv/.torch
	$(BIN)/$(PIP) --no-deps --target .tools/triton triton==3.9.0
	touch $@

.tools/seaweedfs/bin/weed:
	$(or $(CONDA),$(error The mirror's tests need SeaweedFS: put `weed`, micromamba, mamba or conda on the PATH)) \
		create --yes --quiet --prefix $(CURDIR)/.tools/seaweedfs --override-channels --channel conda-forge seaweedfs

.SECONDARY:

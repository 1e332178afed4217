# Every target sets up what it needs, inside this folder.
PYTHON ?= python3
TORCH = torch==2.13.0
BIN = .venv/bin
PIP = pip install --quiet --disable-pip-version-check --no-compile
CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
CONDA_CREATE = $(or $(CONDA),$(error $@ comes from conda-forge: put micromamba, mamba or conda on the PATH)) \
	create --yes --quiet --override-channels --channel conda-forge --prefix
WEED = $(or $(shell command -v weed),.tools/seaweedfs/bin/weed)
# Bytecode is cached at first use, and the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

# The optional test groups need time, or more than Python, make and pip: `make test WITH="long s3"`, or WITH=all.
OPTIONAL = long floor lerobot old_torch pythons browser s3 install
NEEDS_long = about a quarter of an hour
NEEDS_floor = Python 3.11 as PYTHON, since its old packages have no later builds
NEEDS_lerobot = micromamba, mamba or conda
NEEDS_old_torch = micromamba, mamba or conda
NEEDS_pythons = micromamba, mamba or conda
NEEDS_browser = chromium
NEEDS_s3 = SeaweedFS, or micromamba, mamba or conda to install it
NEEDS_install = git
DEFAULT := $(if $(filter 3.11.%,$(shell $(PYTHON) --version)),floor)
CHOSEN = $(if $(filter all,$(WITH)),$(OPTIONAL),$(DEFAULT) $(WITH))
LEFT_OUT = $(filter-out $(CHOSEN),$(OPTIONAL))
$(foreach group,$(filter-out all $(OPTIONAL),$(WITH)),$(error There is no group `$(group)`. WITH takes: $(OPTIONAL) all))

# A group is either a marker or an environment. The longest environments come first, for `make -j2`.
MARKERS = long browser s3 install
VERSIONS = 3.10 3.12 3.13 3.14
ENVIRONMENTS = main $(filter floor,$(CHOSEN)) jax $(filter lerobot old_torch,$(CHOSEN)) \
	$(if $(filter pythons,$(CHOSEN)),$(VERSIONS:%=py%))
UNWANTED = slow $(filter $(MARKERS),$(LEFT_OUT))
PYTEST = pytest -q --dist loadgroup $(if $(UNWANTED),-m 'not $(subst $() , and not ,$(strip $(UNWANTED)))')
S3_SERVER = $(if $(filter s3,$(CHOSEN)),$(WEED))
WORKERS ?= 2
SIMULATORS = $(patsubst tests/simulators/packages/%.txt,.tools/simulators/%/.done,$(wildcard tests/simulators/packages/*.txt))

.PHONY: demo test test-all test-main test-floor test-jax test-lerobot test-old_torch test-pythons setup lint docs torture bench
.PHONY: test-gpu bench-gpu test-gpu-jax bench-gpu-jax

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: $(ENVIRONMENTS:%=test-%) lint docs
	@$(foreach group,$(LEFT_OUT),echo 'Left out: $(group), which needs $(NEEDS_$(group)). Add it with `make test WITH=$(group)`.';)

test-all: $(SIMULATORS)
	$(MAKE) test WITH=all UNWANTED=

test-main: .venv/.dev .tools/triton/.done $(S3_SERVER)
	$(BIN)/$(PYTEST) -n 2

test-floor: $(S3_SERVER)
test-floor test-jax test-lerobot test-old_torch: test-%: .venv-%/.dev
	.venv-$*/bin/$(PYTEST) -n $(WORKERS) --env $*

test-pythons: $(VERSIONS:%=test-py%)
test-py%: .venv-py%/.dev
	.venv-py$*/bin/$(PYTEST) -n $(WORKERS) --env pythons

setup: .venv/.dev $(patsubst %,.venv-%/.dev,$(filter-out main,$(ENVIRONMENTS))) .tools/triton/.done $(S3_SERVER)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site has the repository's layout, so that the same links work in both.
docs: .venv/.dev
	mkdir -p build/pages
	ln -sf $(addprefix ../../,README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples) build/pages
	$(BIN)/mkdocs build --strict

torture: .venv/.dev
	$(BIN)/python -m tests.torture

bench: .venv-bench/.dev
	.venv-bench/bin/python -m benchmarks $(ONLY)

# These four install nothing: they use $(PYTHON) with the packages that it has. DEVICE=cpu rehearses them.
DEVICE ?= cuda
JOBS ?= 4
OWN_PYTHON = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

test-gpu:
	DEVICE=$(DEVICE) $(OWN_PYTHON) -m pytest -q -ra -n $(JOBS) --confcutdir tests/gpu tests/gpu $(if $(ONLY),-k '$(ONLY)')

bench-gpu:
	$(OWN_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(if $(BASELINE),--baseline '$(BASELINE)') $(ONLY)

test-gpu-jax:
	DEVICE=$(DEVICE) $(OWN_PYTHON) -m pytest -q -ra --confcutdir tests/gpu/with_jax tests/gpu/with_jax $(if $(ONLY),-k '$(ONLY)')

bench-gpu-jax:
	$(OWN_PYTHON) -m benchmarks.jax_arrays --device $(DEVICE) $(if $(filter cpu,$(DEVICE)),--scale 0.002 --repeats 1) $(ONLY)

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

.venv-jax/.dev: pyproject.toml requirements-jax.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP) -r requirements-jax.txt
	touch $@

.venv-lerobot/.torch:
	$(CONDA_CREATE) $(CURDIR)/$(@D) python=3.12 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*' pip
	touch $@

.venv-lerobot/.dev: .venv-lerobot/.torch pyproject.toml requirements-lerobot.txt
	$(@D)/bin/$(PIP) -r requirements-lerobot.txt
	touch $@

.venv-old_torch/.dev: pyproject.toml
	$(CONDA_CREATE) $(CURDIR)/$(@D) python=3.10 'pytorch=2.4.0=cpu*' pip
	$(@D)/bin/$(PIP) pytest pytest-xdist pytest-timeout hypothesis safetensors gymnasium -e .
	touch $@

.venv-py%/.dev: pyproject.toml
	$(CONDA_CREATE) $(CURDIR)/$(@D) python=$* pip
	$(@D)/bin/$(PIP) pytest pytest-xdist pytest-timeout hypothesis safetensors -e .
	touch $@

# Outside the environment, where torch would import it in every test. Only the kernel's tests put it on their path.
.tools/triton/.done: | .venv/.torch
	$(BIN)/$(PIP) --no-deps --target .tools/triton triton==3.9.0
	touch $@

# Each in a folder of its own, since they pin other releases of MuJoCo and pymunk than the environment has.
.tools/simulators/%/.done: tests/simulators/packages/%.txt | .venv/.torch
	$(BIN)/$(PIP) --no-deps --upgrade --target $(@D)/site-packages -r $<
	touch $@

.tools/seaweedfs/bin/weed:
	$(CONDA_CREATE) $(CURDIR)/.tools/seaweedfs seaweedfs

.SECONDARY:

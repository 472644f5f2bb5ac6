# Each target sets up what it needs in a local virtual environment. `make test PYTHON=python3.13 VENV=.venv-3.13`
# tries another Python.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
LOWEST_VENV ?= .venv-lowest
TRINITY_VENV ?= .venv-trinity
TRINITY_PINS = tests/support/constraints-trinity.txt
LIBRARIES_VENV ?= .venv-libraries
LIBRARIES_PINS = tests/support/requirements-libraries.txt
KERNELS = $(wildcard core/rollstore/_kernels/*.p[yx][xi])  # an install compiles them again
FRAMEWORKS_VENV ?= .venv-frameworks
FRAMEWORKS_PINS = tests/support/requirements-frameworks.txt
BIN = $(VENV)/bin
INSTALL = -m pip install --quiet --constraint constraints.txt
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadgroup
QUICK = "not slow and not torch and not libraries"

.PHONY: demo demo-llm test test-all test-lowest test-trinity test-libraries test-frameworks lint docs bench bench-gpu soak servers

demo: $(VENV)/.demo
	$(BIN)/rollstore demo

demo-llm: $(VENV)/.demo-llm
	$(BIN)/rollstore demo --llm

test: $(VENV)/.test servers
	$(PYTEST) -n 3 -m $(QUICK)

test-all: test $(VENV)/.torch
	$(PYTEST) -n 3 -m "slow and not torch"
	$(PYTEST) -n 2 -m torch

# The quick tests, with each dependency at the lower bound that pyproject.toml declares.
test-lowest: $(LOWEST_VENV)/.lowest servers
	OMP_NUM_THREADS=1 $(LOWEST_VENV)/bin/python -m pytest --dist loadgroup -n 3 -m $(QUICK) --ignore tests/faults

test-trinity: $(TRINITY_VENV)/.trinity
	OMP_NUM_THREADS=1 $(TRINITY_VENV)/bin/python -m pytest tests/contrib/test_trinity_rft.py

# Import and export, against the libraries whose layouts they read and write.
test-libraries: $(LIBRARIES_VENV)/.libraries
	OMP_NUM_THREADS=1 $(LIBRARIES_VENV)/bin/python -m pytest tests/contrib/data/libraries

# The plug-ins under TransferQueue, verl, Trinity-RFT 0.6 and TRL, and under slime if SLIME_CHECKOUT names a clone.
# Each of their processes would compile PyTorch anew if it could not keep the bytecode.
test-frameworks: $(FRAMEWORKS_VENV)/.frameworks
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(FRAMEWORKS_VENV)/bin/python -m pytest tests/contrib/frameworks

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(BENCH_VENV)/.bench servers
	OMP_NUM_THREADS=1 $(BENCH_VENV)/bin/python -m tests.benchmarks $(ARGS)

bench-gpu: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/python -m tests.benchmarks.gpu $(ARGS)

soak: $(VENV)/.test servers
	$(BIN)/python -m tests.faults.soak $(ARGS)

servers: $(VENV)/.created
	@sh tests/support/install-servers.sh $(VENV)/servers

$(addsuffix /.created,$(VENV) $(BENCH_VENV) $(LOWEST_VENV) $(TRINITY_VENV) $(LIBRARIES_VENV) $(FRAMEWORKS_VENV)): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --upgrade pip
	@touch $@

$(VENV)/.demo: $(VENV)/.created $(KERNELS)
	$(BIN)/python $(INSTALL) --editable ".[demo]"
	@touch $@

$(VENV)/.demo-llm: $(VENV)/.created
	$(BIN)/python $(INSTALL) --editable ".[demo-llm]"
	@touch $@

$(VENV)/.test: $(VENV)/.created $(KERNELS)
	$(BIN)/python $(INSTALL) --editable ".[all]" --group test
	@touch $@

$(VENV)/.torch: $(VENV)/.test
	$(BIN)/python $(INSTALL) --editable ".[demo-llm,rllib,sb3,torchrl]" --group trainers
	@touch $@

$(VENV)/.lint $(VENV)/.docs: $(VENV)/.test
	$(BIN)/python $(INSTALL) --group $(subst .,,$(@F))
	@touch $@

# The extra of aiobotocore names the boto3 that suits it, which spares pip a long search.
$(LOWEST_VENV)/.lowest: $(LOWEST_VENV)/.created tests/support/lowest_versions.py
	$(@D)/bin/python tests/support/lowest_versions.py all > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/lowest.txt --editable ".[all]" --group test "aiobotocore[boto3]"
	@touch $@

$(TRINITY_VENV)/.trinity: $(TRINITY_VENV)/.created $(TRINITY_PINS)
	$(@D)/bin/python -m pip install --quiet --constraint $(TRINITY_PINS) --editable ".[ray,testing]" --group trinity
	$(@D)/bin/python -m pip install --quiet --constraint $(TRINITY_PINS) --no-deps trinity-rft verl
	@touch $@

# Two versions of LeRobot cannot share a folder, and the older needs an older `datasets`.
$(LIBRARIES_VENV)/.libraries: $(LIBRARIES_VENV)/.created $(LIBRARIES_PINS)
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $(LIBRARIES_PINS)
	$(@D)/bin/python -m pip install --quiet --no-deps --editable .
	$(@D)/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D)/lerobot-2 lerobot==0.3.3 datasets==3.6.0
	@touch $@

# verl installs a package named `tests`, which would hide ours.
$(FRAMEWORKS_VENV)/.frameworks: $(FRAMEWORKS_VENV)/.created $(FRAMEWORKS_PINS)
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --requirement $(FRAMEWORKS_PINS)
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts --editable .
	rm -rf $(@D)/lib/*/site-packages/tests
	@touch $@

$(BENCH_VENV)/.bench: $(BENCH_VENV)/.created $(KERNELS)
	$(BENCH_VENV)/bin/python $(INSTALL) --editable ".[ray,redis,data]" --group bench
	$(BENCH_VENV)/bin/python $(INSTALL) --no-deps trinity-rft
	$(BENCH_VENV)/bin/python tests/support/build_torchrl.py
	@touch $@

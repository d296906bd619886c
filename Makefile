# Each target does its own set-up, into .venv.
PYTHON ?= python3
BIN := .venv/bin
# What CI tests. With an NVIDIA driver, pip takes the newest torch instead.
TORCH_FOR_CPU := torch==2.13.0
# The newest releases that Unsloth accepts.
UNSLOTH_PINS := 'transformers==5.17.0' 'trl==1.15.0' 'datasets<5'
# For 2 cores. Many tests spend their time waiting, for Slurm or for a timeout.
TEST_PROCESSES ?= 3
# A release of uv to install with. It takes half the time of pip, but does not read pip's settings.
UV_RELEASE ?=

LABEXTENSION := labextension/dist/package.json
LABEXTENSION_SOURCES := $(wildcard labextension/src/* labextension/style/* nbfinetune/notebook/static/*)
NODE_MODULES := labextension/node_modules/.package-lock.json

.PHONY: install lock labextension lab test test-all quick lint smoke soak

install: .venv/installed

# Installing builds the labextension where there is Node, and copies it into .venv.
.venv/installed: pyproject.toml constraints.txt labextension/package-lock.json $(LABEXTENSION_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nbfinetune needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	command -v nvidia-smi >/dev/null || $(BIN)/pip install --quiet --constraint constraints.txt $(TORCH_FOR_CPU)
	$(if $(UV_RELEASE),$(BIN)/pip install --quiet uv==$(UV_RELEASE))
	$(if $(UV_RELEASE),$(BIN)/uv pip install --python $(BIN)/python,$(BIN)/pip install) --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pins the newest releases that pyproject.toml allows.
lock: install
	$(BIN)/pip install --quiet --dry-run --ignore-installed --report .venv/resolved.json $(TORCH_FOR_CPU) '.[dev]'
	$(BIN)/python .ci/write_constraints.py .venv/resolved.json constraints.txt

$(NODE_MODULES): labextension/package-lock.json
	@command -v npm >/dev/null || { echo "Linting and testing the labextension need Node 20.19 or newer, with npm."; exit 1; }
	cd labextension && npm ci --ignore-scripts --no-audit --no-fund

labextension: $(LABEXTENSION)

$(LABEXTENSION): $(NODE_MODULES) labextension/package.json $(LABEXTENSION_SOURCES)
	cd labextension && npm run --silent build

lab: install
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab $$([ "$$(id -u)" = 0 ] && echo --allow-root) \
		--LabApp.default_url=/lab/tree/notebooks/quickstart.ipynb $(LAB_OPTIONS)

test: lint
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist worksteal --durations 40 -m 'not thorough'

test-all: test
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10 -m thorough

quick: install
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations 10 -m 'not slow and not thorough' \
		--ignore-glob 'tests/fast/test_*kernels.py' --ignore tests/fast/test_memory.py --ignore tests/data/test_published_templates.py

lint: install $(NODE_MODULES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd labextension && npm run --silent lint

soak: install
	SOAK_KILLS=50 $(BIN)/pytest tests/faults/test_soak.py

# A second environment with the older libraries. It takes torch and all else from the first.
.venv/pinned/installed: pyproject.toml | .venv/installed
	$(BIN)/python -m venv --clear .venv/pinned
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv/pinned/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	.venv/pinned/bin/pip install --quiet $(UNSLOTH_PINS)
	touch $@

# Plugins are named, or pytest would load those of the first environment's newer libraries.
smoke: .venv/pinned/installed
	.venv/pinned/bin/python -c 'import transformers, trl; print("transformers", transformers.__version__, "trl", trl.__version__)'
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/pinned/bin/python -m pytest -p pytest_timeout --durations 10 -m smoke $(SMOKE_OPTIONS)

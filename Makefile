# Each target makes its own environment in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-models test-engines test-browser test-faults test-fuzz test-soak test-deploy test-versions test-hub lint bench bench-faults bench-zoo

demo: .venv/installed
	$(BIN)/dumpd demo $(FLAGS)

test: .venv/installed
	$(BIN)/python -m pytest $(FLAGS)

test-models test-engines test-browser test-faults test-fuzz test-soak test-hub: test-%: .venv/installed
	$(BIN)/python -m pytest -m $* $(FLAGS)

test-deploy: .venv/installed .tools/kubernetes/installed
	PATH="$(CURDIR)/.tools/kubernetes/bin:$$PATH" $(BIN)/python -m pytest -m deploy $(FLAGS)

test-versions:
	PYTHON=$(PYTHON) .ci/versions oldest
	PYTHON=$(PYTHON) .ci/versions newest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m tests.benchmarks.capture_cost
	$(BIN)/python -m tests.benchmarks.watching
	$(BIN)/python -m tests.benchmarks.comparison_speed
	$(BIN)/python -m tests.benchmarks.scale
	$(BIN)/python -m tests.benchmarks.controller_scale
	$(BIN)/python -m tests.benchmarks.collection
	$(BIN)/python -m tests.benchmarks.diagnosis

bench-faults: .venv/installed
	$(BIN)/python -m tests.benchmarks.faults $(FLAGS)

bench-zoo: .venv/installed
	$(BIN)/python -m tests.benchmarks.zoo $(FLAGS)

.venv/installed: pyproject.toml constraints.txt $(wildcard dumpd/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[dev]'
	touch $@

.tools/kubernetes/installed:
	@command -v micromamba > /dev/null || { echo "Install micromamba, which fetches the Kubernetes tools."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/kubernetes --override-channels --channel conda-forge \
		kubernetes-server kubernetes-client etcd kustomize
	touch $@

# Each target makes its own environment in .venv.
PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
# pip fetches torch, so that its settings choose the build. uv installs the rest, several times faster.
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
UV := $(BIN)/uv pip install --quiet
VLLM := tests/engines/vllm_on_cpu
# Modules are compiled as they are first imported. Without that cache, every process of a test would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-models test-engines test-vllm test-browser test-faults test-fuzz test-soak test-deploy test-storage test-triton test-gpu test-versions test-hub tools lint bench bench-gpu bench-faults bench-ports bench-zoo

demo: .venv/installed
	$(BIN)/dumpd demo $(FLAGS)

test: .venv/installed
	$(BIN)/python -m pytest $(FLAGS)

# Only the files that use the marker are collected, since importing the others takes seconds.
test-models test-engines test-vllm test-browser test-faults test-fuzz test-soak test-deploy test-storage test-triton test-hub: test-%: .venv/installed
	$(BIN)/python -m pytest -m $* -o testpaths="$(sort $(shell grep -rlw --include='test_*.py' 'mark\.$*' tests))" $(FLAGS)

test-engines: .tools/vllm/installed .tools/sglang/installed .tools/msprobe/installed

test-vllm: .tools/vllm/installed

test-deploy: .tools/kubernetes/installed
test-deploy: export PATH := $(CURDIR)/.tools/kubernetes/bin:$(PATH)

test-storage: .tools/seaweedfs/installed
test-storage: export PATH := $(CURDIR)/.tools/seaweedfs/bin:$(PATH)

test-triton: .tools/triton/installed
test-triton: export PYTHONPATH := $(CURDIR)/.tools/triton
test-triton: export TRITON_INTERPRET := 1

# These install nothing, and take $(PYTHON) with the torch that the GPU's machine has.
test-gpu bench-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/client$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c 'import torch; torch.cuda.init()'
	$(PYTHON) -m pytest -m cuda -o testpaths="$(sort $(shell grep -rlw --include='test_*.py' -e gpu -e 'mark\.cuda' tests))" $(FLAGS)

bench-gpu:
	$(PYTHON) -m tests.benchmarks.gpu_cost $(FLAGS)

test-versions: .venv/installed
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
	$(BIN)/python -m tests.benchmarks.ports
	$(BIN)/python -m tests.benchmarks.rollouts
	$(BIN)/python -m tests.benchmarks.effects
	$(BIN)/python -m tests.benchmarks.scale
	$(BIN)/python -m tests.benchmarks.controller_scale
	$(BIN)/python -m tests.benchmarks.collection
	$(BIN)/python -m tests.benchmarks.diagnosis
	$(BIN)/python -m tests.benchmarks.probe

bench-faults: .venv/installed
	$(BIN)/python -m tests.benchmarks.faults $(FLAGS)

bench-ports: .tools/ports/installed
	PYTHONPATH=.tools/ports $(BIN)/python -m tests.benchmarks.real_ports $(FLAGS)

bench-zoo: .venv/installed
	$(BIN)/python -m tests.benchmarks.zoo $(FLAGS)

.venv/installed: pyproject.toml constraints.txt $(wildcard dumpd/kernels/*.[ch])
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) install --no-compile --no-deps --constraint constraints.txt $(TORCH) uv
	$(UV) --python $(BIN)/python --constraint constraints.txt --reinstall-package dumpd --editable '.[dev]' $(TORCH)
	@# Compiles the largest imports once, or each of CI's stages would do that at the same moment.
	$(BIN)/python -c 'import gc, os; gc.disable(); import torch._dynamo, transformers.modeling_utils; os._exit(0)'
	touch $@

tools: .tools/triton/installed .tools/vllm/installed .tools/sglang/installed .tools/msprobe/installed .tools/kubernetes/installed .tools/seaweedfs/installed

# vLLM needs other versions of some libraries than the tests do, so it has an environment of its own.
.tools/vllm/installed: .venv/installed $(VLLM)/pyproject.toml $(VLLM)/excluded.txt
	$(BIN)/python -m venv --clear --without-pip $(@D)
	@# Hard links bring the bytecode along, which would take longer to compile again than the packages to install.
	cp --archive --link $(foreach name,torch functorch sympy mpmath networkx transformers,.venv/lib/python*/site-packages/$(name)*) $(@D)/lib/python*/site-packages
	@# vLLM pins a later torch, whose build on PyPI takes 5 GB.
	echo $(TORCH) | $(UV) --python $(@D)/bin/python --overrides - --excludes $(VLLM)/excluded.txt --editable $(VLLM) --editable .
	@# Each of vLLM's processes imports thousands of modules, and collecting garbage less often makes that quicker.
	cd $(@D)/lib/python*/site-packages && echo 'import gc; gc.set_threshold(500_000)' > fewer_collections.pth
	touch $@

.tools/sglang/installed: | .venv/installed
	$(UV) --python $(BIN)/python --target $(@D) --no-deps --only-binary :all: sglang==1.0.1
	touch $@

.tools/triton/installed: | .venv/installed
	$(UV) --python $(BIN)/python --target $(@D) --no-deps triton==3.8.0
	touch $@

# Its other dependencies are in .venv already, or only convert models.
.tools/msprobe/installed: | .venv/installed
	$(UV) --python $(BIN)/python --target $(@D) --no-deps --only-binary :all: \
		mindstudio-probe==26.2.0 einops et-xmlfile openpyxl pandas pytz
	touch $@

.tools/ports/installed: | .venv/installed
	$(UV) --python $(BIN)/python --target $(@D) --no-deps timm==1.0.32 torchvision==0.28.0 peft==0.22.0 onnx==1.24.0 onnxruntime==1.32.0 flatbuffers
	rm -rf $(@D)/torchvision/*.so $(@D)/torchvision.libs
	touch $@

.tools/kubernetes/installed:
	@command -v micromamba > /dev/null || { echo "Install micromamba, which fetches the Kubernetes tools."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/kubernetes --override-channels --channel conda-forge \
		kubernetes-server kubernetes-client etcd kustomize
	touch $@

.tools/seaweedfs/installed:
	@command -v micromamba > /dev/null || { echo "Install micromamba, which fetches SeaweedFS."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/seaweedfs --override-channels --channel conda-forge seaweedfs=4.18
	touch $@

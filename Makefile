PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv-tools
OLDEST := .venv-oldest
# The floors in pyproject.toml.
OLDEST_TORCH := torch==2.9.1 torchvision==0.24.1
PACKAGES := -c "import site; print(site.getsitepackages()[0])"
# These tests fork their ranks, which a GPU's driver would forbid. The tools come uncompiled, so bytecode must be kept.
ON_CPU := CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE=
TEST := $(ON_CPU) $(BIN)/pytest -q --numprocesses 2 --dist worksteal
TEST_TOOLS := $(ON_CPU) $(TOOLS)/bin/python -m pytest -q -m tools

.PHONY: demo fed-demo unit test slow long gpu tools oldest lint bench

demo: .venv/installed
	$(BIN)/oarlock train digits --nproc 2 --device cpu

fed-demo: .venv/installed
	$(BIN)/python examples/fed_demo.py

unit: .venv/installed
	$(TEST) -m unit

test: .venv/installed
	$(TEST)

slow: .venv/installed
	$(TEST) -m "slow and not long"

long: .venv/installed
	$(TEST) -m long

# With fewer GPUs than ranks, the ranks share them. DEVICE=cpu rehearses the same tests on CPU ranks.
gpu: .venv/installed
ifeq ($(DEVICE),cpu)
	$(TEST) tests/gpu -m rehearsal
else
	$(BIN)/python -c "import sys, torch; torch.cuda.device_count() or sys.exit('no GPU was found; try make gpu DEVICE=cpu')"
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal tests/gpu -m gpu
endif

# The silo's test mostly waits for TensorFlow to be imported, so it runs beside the others.
tools: $(TOOLS)/installed
	$(TEST_TOOLS) tests/tools/test_keras_silo.py & \
	$(TEST_TOOLS) tests/tools --ignore tests/tools/test_keras_silo.py; others=$$?; wait $$! && exit $$others

oldest: $(OLDEST)/installed
	$(ON_CPU) $(OLDEST)/bin/python -m pytest -q --numprocesses 2 --dist worksteal -m oldest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python benchmarks/run_all.py --device $(or $(DEVICE),cpu)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

# Apart from .venv, because TensorBoard and transformers import TensorFlow wherever they find it.
$(TOOLS)/installed: .venv/installed
	$(BIN)/python -m venv --without-pip $(TOOLS)
	$(BIN)/python $(PACKAGES) > "$$($(TOOLS)/bin/python $(PACKAGES))/main.pth"
	$(TOOLS)/bin/python -m pip install --quiet --no-compile --editable '.[dali,datasets,keras,tensorflow]'
	touch $@

# The oldest supported torch, over .venv's other packages. Importing it loads CUDA libraries that these tests never call,
# so it borrows those that .venv has, which halves the download. If it then cannot be imported, it gets all of its own.
$(OLDEST)/installed: .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(OLDEST)
	($(BIN)/python $(PACKAGES); echo "$(CURDIR)/src") > "$$($(OLDEST)/bin/python $(PACKAGES))/main.pth"
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --no-deps $(OLDEST_TORCH) \
		nvidia-cublas-cu12==12.8.4.1 nvidia-cufft-cu12==11.3.3.83 nvidia-cuda-cupti-cu12==12.8.90 nvidia-cuda-runtime-cu12==12.8.90
	ln -s "$$($(BIN)/python $(PACKAGES))"/nvidia/*/lib/lib*.so.* "$$($(OLDEST)/bin/python $(PACKAGES))/torch/lib"
	$(ON_CPU) $(OLDEST)/bin/python -c "import torchvision" || $(OLDEST)/bin/python -m pip install --quiet --no-compile $(OLDEST_TORCH)
	touch $@

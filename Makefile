PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv-tools
PACKAGES := -c "import site; print(site.getsitepackages()[0])"

.PHONY: demo fed-demo test slow tools lint

demo: .venv/installed
	$(BIN)/oarlock train digits --nproc 2 --device cpu

fed-demo: .venv/installed
	$(BIN)/python examples/fed_demo.py

test: .venv/installed
	$(BIN)/pytest -q

slow: .venv/installed
	$(BIN)/pytest -q -m slow

# The packages are installed uncompiled, so the first import must be allowed to keep its bytecode.
tools: $(TOOLS)/installed
	PYTHONDONTWRITEBYTECODE= $(TOOLS)/bin/python -m pytest -q -m tools tests/tools

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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

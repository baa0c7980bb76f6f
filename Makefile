PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart test lint test-slow soak

quickstart: $(VENV)/.has-train
	$(BIN)/rlrun launch configs/quickstart.toml

test: $(VENV)/.has-train $(VENV)/.has-dev
	$(BIN)/pytest -q

lint: $(VENV)/.has-train $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.has-train $(VENV)/.has-dev $(VENV)/.has-peers
	$(BIN)/pytest -q -m slow

soak: $(VENV)/.has-train $(VENV)/.has-dev
	$(BIN)/pytest -s -v -m soak

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs one extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

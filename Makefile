# `make serve` and `make test` need only Python 3.11 or later. Each sets up .venv from the pinned versions.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
# Set it to the index of CPU builds of torch, to skip gigabytes of CUDA libraries that an export never uses.
TORCH_INDEX ?=

.PHONY: serve test lint pins

serve: .venv/.full
	$(BIN)/tokenmill serve $(MODEL) --models-dir models $(FLAGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the pins from what .venv holds. Upgrade there, test, then run this.
pins:
	$(BIN)/python requirements/pin.py

.venv/.%: requirements/%.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	sh requirements/install.sh $(BIN)/pip $< "$(TORCH_INDEX)"
	$(BIN)/pip install -q --no-deps -e .
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint verify gpu oldest

demo: .venv/.installed
	$(BIN)/sfda demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

verify: .venv/.installed-dev
	$(BIN)/pytest -v tests/test_claims.py

gpu: .venv/.installed-dev
	$(BIN)/pytest -m cuda tests/test_cuda.py
	$(BIN)/python -m benchmarks.gpu

# Every dependency at its lower bound, in an environment of its own.
oldest:
	$(PYTHON) -m venv .venv-oldest
	grep -o '"[a-z][][a-z0-9-]*>=[0-9.]*' pyproject.toml | sed 's/"//; s/\[.*\]//; s/>=/==/' > .venv-oldest/pins.txt
	.venv-oldest/bin/python -m pip install -c .venv-oldest/pins.txt -e '.[dev]'
	.venv-oldest/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.installed

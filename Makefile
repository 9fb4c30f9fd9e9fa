PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-rig lint schemas

demo: .venv/installed
	$(BIN)/tracekit replay traces/chat.parquet --speed 2x

test: .venv/installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal

# These need the real LLM server in ../shared, Chromium, Ray and the right to make network namespaces.
test-rig: .venv/installed-dev
	$(BIN)/python -m pip install -q -e '.[ray]'
	$(BIN)/pytest -q -m rig --timeout 1200

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: .venv/installed
	$(BIN)/python schemas/generate.py

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

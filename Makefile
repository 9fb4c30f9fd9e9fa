PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-rig test-agents lint schemas

# Replays on the simulated server, says why some requests were slow, and predicts the replicas for eight times the load.
demo: .venv/installed
	$(BIN)/tracekit record --workload traces/demo.toml -o runs/demo.parquet --force
	$(BIN)/tracekit replay runs/demo.parquet -o runs/demo --force
	$(BIN)/tracekit explain runs/demo
	$(BIN)/tracekit fit runs/demo -o runs/demo-twin.json --force
	$(BIN)/tracekit sweep runs/demo.parquet --twin runs/demo-twin.json --scale 8x --by replicas \
		--router least-loaded --slo 'ttft_p90<300ms' -o runs/demo-sweep --force

test: .venv/installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal

# These need the real engines in ../shared, Chromium, tcpdump, npm, Ray and the right to make network namespaces.
test-rig: .venv/installed-dev
	$(BIN)/python -m pip install -q -e '.[ray]'
	$(BIN)/pytest -q -m rig --timeout 1200

# Records Codex CLI, opencode and apps on the Agents SDK and LangGraph, at the versions in tests/agents, and replays
# them on real engines. It needs npm, ../shared and the right to make network namespaces.
test-agents: .venv/installed-dev
	$(BIN)/pytest -q -s -m agents --timeout 1200 tests/agents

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

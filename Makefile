PYTHON ?= python3
BIN := .venv/bin
EXPERIMENTS := demo images analyses study effects network_or_trait surfaces tables imputation digits \
	experts equivalence integrals random_problems coverage edges stein_calibration dependent_checks \
	posteriors calibration scaling groups state_space engines

.PHONY: test test-slow test-all demo lint figures benchmark

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m slow

test-all: test test-slow

demo: .venv/installed
	$(BIN)/python -m experiments.demo build

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: .venv/installed
	set -e; for name in $(EXPERIMENTS); do $(BIN)/python -m experiments.$$name; done

benchmark: .venv/installed
	$(BIN)/pip install --quiet -e ".[benchmark]"
	$(BIN)/python -m experiments.benchmark
	$(BIN)/python -m experiments.benchmark.posterior
	$(BIN)/python -m experiments.benchmark.errors

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev,experiments]"
	touch $@

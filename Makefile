PYTHON ?= python3
BIN := .venv/bin
EXPERIMENTS := demo analyses dependent_checks pollution equivalence checkerboard digits missing imputation \
	experts coverage wind edges likelihood tables personality budgets surfaces \
	random_problems stein_calibration engines study curvature state_space groups effects network_or_trait posteriors calibration scaling after_fit integrals

.PHONY: test test-slow test-all demo lint figures benchmark

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m slow

test-all: test test-slow

demo: .venv/installed
	$(BIN)/python -m experiments.demo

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

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev,experiments]"
	touch $@

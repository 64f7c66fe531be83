# Every target does the set-up that it needs. Pass options with ARGS, as in `make run ARGS="--port 9000"`.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test quick test-large test-agents test-windows test-vulkan test-gpu lint bench soak docs setup setup-dev

run: setup
	$(BIN)/llamaserve serve $(ARGS)

test: lint
	$(BIN)/pytest -n auto $(ARGS)

quick: lint
	$(BIN)/pytest -n auto -m "not real_model and not browser and not installs and not slow and not large_model and not real_agents" $(ARGS)

test-large: setup-dev
	$(BIN)/pytest -m large_model $(ARGS)

test-agents: setup-dev
	$(BIN)/pytest -m real_agents $(ARGS)

test-windows: setup-dev
	$(BIN)/python -m scripts.under_wine -n auto $(ARGS)

test-vulkan: setup-dev
	$(BIN)/python -m scripts.on_lavapipe $(ARGS)

test-gpu:
	@$(PYTHON) scripts/set_up.py --dev --no-engine
	$(BIN)/python -m scripts.gpu $(ARGS)

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup-dev
	$(BIN)/python -m benchmarks.bench $(ARGS)

soak: setup-dev
	$(BIN)/python -m tests.soak $(ARGS)

docs: setup
	$(BIN)/python -m scripts.references

setup:
	@$(PYTHON) scripts/set_up.py

setup-dev:
	@$(PYTHON) scripts/set_up.py --dev

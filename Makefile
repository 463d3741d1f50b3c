PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
VLLM_VENV ?= .venv-vllm
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

# The tests start many processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-vllm format gpu-check

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	@test -L realplan/planner || { echo "realplan needs symbolic links: git clone -c core.symlinks=true" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[run,ray,hub,wandb,dev]'
	touch $@

# vLLM's wheel is for CUDA. Without its dependencies it runs on a CPU, under the stand-ins of its tests.
$(VLLM_VENV)/installed: setup.cfg tests/with_vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --no-warn-conflicts --requirement tests/with_vllm/requirements.txt --editable '.[run]'
	$(VLLM_VENV)/bin/pip install --quiet --no-deps vllm==0.35.0
	touch $@

demo: install
	$(BIN)/realplan profile plans/demo/job.yaml --out $(DEMO)/profile.json
	$(BIN)/realplan search plans/demo/job.yaml --profile $(DEMO)/profile.json --out $(DEMO)/plan.yaml
	$(BIN)/realplan run $(DEMO)/plan.yaml --out $(DEMO)/run
	$(BIN)/realplan search plans/ppo-70b-128.yaml --out $(DEMO)/ppo-70b-128.yaml

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p realplan
	$(BIN)/lint-imports
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow $(ONLY)

test-vllm: $(VLLM_VENV)/installed
	unshare --map-root-user --net sh -c 'ip link set lo up && $(VLLM_VENV)/bin/pytest tests/with_vllm'

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(PARTS) $(if $(DEVICE),--device $(DEVICE))

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

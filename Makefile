# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU := $(shell $(PYTHON) -c "from official.distribute import cards; print('gpu' * cards.has_nvidia_card())")
COUNT_GPUS = $(shell $(BIN)/python -c "from official.distribute import launcher; print(launcher.count_gpus())")
# Two GPUs, or two CPU replicas in their place, unless there is just one GPU.
REPLICAS = $(if $(and $(GPU),$(filter 1,$(COUNT_GPUS))),1,2)
COMMA := ,
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
SIDE_BY_SIDE := --numprocesses logical --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
OF_USAGE := tests/serving tests/test_docs.py tests/test_templates.py

.PHONY: mnist setup horovod test test-usage test-failures test-keras test-hub test-released test-clusters test-buckets minio test-mock test-gpu lint check

mnist: setup
	$(BIN)/python -m official.mnist --num_gpus $(REPLICAS) $(FLAGS)

setup: $(VENV)/.installed

horovod: setup
	$(BIN)/python utils/install_horovod.py

test: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "not quiet" \
		--ignore tests/gpu --ignore tests/fitting --ignore tests/hub --ignore tests/released \
		--ignore tests/garden --ignore tests/clusters --ignore tests/buckets \
		$(addprefix --ignore ,$(OF_USAGE)) $(FLAGS)

test-usage: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest $(OF_USAGE) $(FLAGS)

test-failures: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest -m quiet $(FLAGS)

test-keras: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest tests/fitting $(FLAGS)

# keras-hub pins packages of its own, so they go into a folder beside the environment's.
test-hub: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/hub -r tests/hub/requirements.txt
	PYTHONPATH=$(abspath $(VENV))/hub $(BIN)/python -m pytest tests/hub $(FLAGS)

test-released: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest tests/released $(FLAGS)

test-clusters: $(VENV)/.dev
	tests/clusters/install $(abspath $(VENV))/kubernetes
	PATH="$$PATH:$(abspath $(VENV))/kubernetes/bin" $(BIN)/python -m pytest tests/clusters $(FLAGS)

test-buckets: $(VENV)/.dev minio
	$(BIN)/python -m pytest tests/buckets $(FLAGS)

# A real S3 server. Without micromamba it is left out, and its tests are skipped, or fail in CI.
minio: setup
	test -x $(VENV)/minio/bin/minio || ! command -v micromamba >/dev/null \
		|| micromamba create --yes --quiet --prefix $(abspath $(VENV))/minio \
			--channel conda-forge --override-channels minio-server

test-mock: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest tests/gpu $(FLAGS)

test-gpu: $(if $(GPU),$(VENV)/.dev $(VENV)/.horovod)
	$(if $(GPU),,$(error This machine has no NVIDIA card. `make test-mock` checks on mock GPUs instead))
	$(BIN)/python -m tests.gpu.report $(FLAGS)

check: lint
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "not slow" $(FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) ".$(if $(GPU),[$(GPU)])"
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) ".[dev$(if $(GPU),$(COMMA)$(GPU))]"
	@touch $@

# Status 3 means that there is no compiler. Horovod's tests are then skipped, or fail in CI.
$(VENV)/.horovod: $(VENV)/.installed utils/install_horovod.py
	$(BIN)/python -c "import importlib.util as u, sys; sys.exit(not u.find_spec('horovod'))" \
		|| $(BIN)/python utils/install_horovod.py && touch $@ || test $$? = 3

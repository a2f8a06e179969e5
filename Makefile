# Every target sets up what it needs, in .venv (and .engine, .engine-cpu or .cluster for real servers).
PYTHON ?= python3
BIN := .venv/bin
CYTHON := $(shell find cext -name '*.pyx' -o -name '*.px[di]')
TEST_CYTHON := tests/cext/wire/batch_view.pyx
export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
export VLLM_HOST_IP := 127.0.0.1
# Or each of the tests' hundreds of processes would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build proto demo lint test test-workers test-dashboard test-engine test-tier test-cluster test-install
.PHONY: test-sanitized fuzz fuzz-api soak limits bench bench-live bench-tier bench-cluster bench-routing
.PHONY: bench-fairness bench-disk bench-pulls wheel clean

build: .venv/.built .venv/.built-for-tests

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvfold needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/.built

.venv/.built: setup.py $(CYTHON) | .venv/.installed
	@# The installation has just compiled them, on the first run.
	@[ -e $@ ] && [ -z "$$(find $^ -newer $@)" ] || $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

.venv/.built-for-tests: $(TEST_CYTHON) .venv/.built
	$(BIN)/python -m tests.cext.wire.build_view
	touch $@

# The last protoc whose output has no check of the runtime's version, so that it loads on every
# protobuf that pyproject.toml allows. It has wheels up to Python 3.12.
build/protoc/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet grpcio-tools==1.64.3 'setuptools<81'
	touch $@

proto: build build/protoc/.installed
	build/protoc/bin/python -m grpc_tools.protoc -Ikvfold=. --python_out=build/import-root \
		kvfold/router/api/envoy/extproc.proto

wheel:
	PYTHON=$(PYTHON) deploy/build-wheel dist

demo: build
	$(BIN)/kvfold demo $(ARGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(CYTHON) $(TEST_CYTHON)
	$(BIN)/mypy

# Many tests wait on sockets and timers, so there are more workers than a small machine has cores.
WORKERS := -n 7 --dist worksteal

test: lint
	$(BIN)/pytest $(WORKERS) $(ARGS)

# The tests that talk to a gateway, once more with two workers in each.
BLACK_BOX := tests/field tests/cli tests/router/api tests/router/app tests/router/auth tests/router/fleet \
	tests/router/net tests/router/proxy tests/router/routing tests/router/telemetry tests/router/tenants

test-workers: build
	TEST_WORKERS=2 $(BIN)/pytest $(WORKERS) $(BLACK_BOX) $(ARGS)

test-dashboard: build
	$(BIN)/pytest tests/dashboard -o addopts= $(ARGS)

.engine/.installed: tests/engine/setup tests/engine/models.py tests/engine/pins.txt $(wildcard tests/engine/standin/*.py)
	PYTHON=$(PYTHON) tests/engine/setup .engine
	touch $@

test-engine: build .engine/.installed
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine" $(BIN)/pytest tests/engine -o addopts= $(ARGS)

.engine-cpu/.installed: tests/inference/setup tests/inference/pins.txt tests/engine/pins.txt
	PYTHON=$(PYTHON) tests/inference/setup .engine-cpu
	touch $@

.venv/.installed-for-pulls: .venv/.installed
	$(BIN)/python -m pip install --quiet -c constraints.txt mooncake-transfer-engine-non-cuda
	touch $@

test-tier: build .engine-cpu/.installed .venv/.installed-for-pulls
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine-cpu" $(BIN)/pytest tests/inference -o addopts= $(ARGS)

.cluster/.installed: tests/cluster/setup
	PYTHON=$(PYTHON) tests/cluster/setup .cluster
	touch $@

CLUSTER_TESTS := tests/cluster tests/router/proxy/test_disaggregation.py tests/field/test_discovery_and_replicas.py

test-cluster: build .cluster/.installed
	KVFOLD_TEST_CLUSTER="$(CURDIR)/.cluster" $(BIN)/pytest $(CLUSTER_TESTS) -o addopts= $(ARGS)

test-install: build
	$(BIN)/pytest tests/install -o addopts= $(ARGS)

# Everything is about five times as slow there. The default capture would lose a sanitizer's report.
test-sanitized: build
	tests/fuzz/sanitized -m pytest $(WORKERS) --capture=sys --timeout=600 $(ARGS)

fuzz: build
	tests/fuzz/sanitized -m tests.fuzz $(ARGS)

.sanitized/schemathesis/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet schemathesis==4.32.5
	touch $@

fuzz-api: build .sanitized/schemathesis/.installed
	$(BIN)/python -m tests.fuzz.openapi "$(CURDIR)/.sanitized/schemathesis/bin/schemathesis" $(ARGS)

soak: build
	$(BIN)/python -m benchmarks.soak $(ARGS)

limits: build
	$(BIN)/python -m benchmarks --parts limits scaling $(ARGS)

# Each peer of the benchmarks gets an environment of its own.
PEERS := $(patsubst benchmarks/peers/%.txt,.peers/%/.installed,$(wildcard benchmarks/peers/*.txt))

.peers/lmcache/.installed: PIP_FLAGS += --no-deps
.peers/%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) -r $<
	touch $@

bench: build $(PEERS)
	$(BIN)/python -m benchmarks $(ARGS)

bench-live: build .engine/.installed .peers/smg/.installed .peers/vllm-router/.installed
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine" $(BIN)/python -m benchmarks.live $(ARGS)

bench-fairness: build .engine/.installed
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine" $(BIN)/python -m benchmarks.fairness $(ARGS)

bench-tier: build .engine-cpu/.installed
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine-cpu" $(BIN)/python -m benchmarks.evicted $(ARGS)

bench-disk: build .engine-cpu/.installed
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine-cpu" $(BIN)/python -m benchmarks.slow_disk $(ARGS)

bench-pulls: build .engine-cpu/.installed .venv/.installed-for-pulls
	KVFOLD_TEST_ENGINE="$(CURDIR)/.engine-cpu" $(BIN)/python -m benchmarks.pulls $(ARGS)

bench-cluster: build .cluster/.installed
	KVFOLD_TEST_CLUSTER="$(CURDIR)/.cluster" $(BIN)/python -m benchmarks.cluster $(ARGS)

# TRACES is a folder of request traces; docs/routing.md says which, and where they come from.
bench-routing: build
	$(BIN)/python benchmarks/routing.py $(TRACES) $(ARGS)

clean:
	rm -rf .venv .engine .engine-cpu .cluster .peers .sanitized build dist *.egg-info cext/*.so cext/*/*.so tests/cext/*/*.so

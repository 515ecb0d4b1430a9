# Needs only Python 3.10+ and make. Each target installs what it uses into $(VENV), once; those for a GPU, into $(GPU_BUILD).

PYTHON ?= python3
VENV ?= .venv
HTTP_PORT ?= 8000
GRPC_PORT ?= 8001
METRICS_PORT ?= 8002
# The tests spend much of their time waiting for servers. 0 runs them in pytest's own process.
TEST_PROCESSES ?= 3
# Passed on by the targets that test or measure: make test ARGS='-k batch'
ARGS ?=
# The build that test, fuzz and soak run: make soak BUILD=compiled
BUILD ?= interpreted
# Where test-gpu and bench-gpu keep the packages that $(PYTHON) lacks, and test-gpu writes its report.
GPU_BUILD ?= build/gpu
# The machine that gpu-wheels fetches for.
GPU_PYTHON_VERSION ?= 3.12
GPU_MACHINE ?= x86_64

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
STAMP := $(VENV)/.installed
# The environment has the source, as an editable install. The compiled build lies apart, and goes before it when wanted.
COMPILED := $(abspath $(VENV))/compiled
IN_compiled := PYTHONPATH='$(COMPILED)'
SOURCE := hatch_build.py pyproject.toml $(shell find src -type f -not -path '*/__pycache__/*' -not -path '* *')
# With the names in it, so that a file that is deleted or renamed makes it out of date too.
COMPILED_STAMP := $(STAMP)-compiled-$(firstword $(shell echo '$(sort $(SOURCE))' | cksum))
QUICK_TESTS := tests/unit tests/e2e tests/fuzz
REQUEST_PATH_TESTS := tests/fuzz tests/soak/test_bls_memory.py \
	$(addprefix tests/unit/,core engine frontends scheduling transport workers) \
	$(addprefix tests/e2e/,access batching bls cache ensembles io_workers network overload protocol rate_limiter \
	sequences shared_memory streaming tracing workers)
PORT_TESTS := $(addprefix tests/e2e/,access protocol streaming network/test_floods.py network/test_timeouts.py network/test_tls.py)
# pytest rewrites every module of a package whose plugin it finds by itself. That is slow, and Python 3.11.7's parser
# can fail when an embedded server's threads import at once.
PLUGINS := --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest -p despina.testing
PYTEST = $(IN_$(BUILD)) $(BIN)/python -m pytest $(PLUGINS) --numprocesses $(TEST_PROCESSES) --dist loadfile
# pip matches a platform's number exactly.
GPU_PLATFORMS := $(foreach tag,2014 _2_17 _2_24 _2_26 _2_27 _2_28 _2_31,--platform manylinux$(tag)_$(GPU_MACHINE))
ON_GPU := GPU_BUILD='$(GPU_BUILD)' $(PYTHON) scripts/gpu/run.py
EXAMPLE_REQUEST := {"inputs": [{"name": "VECTOR", "datatype": "FP32", "shape": [1, 2], "data": [3, 4]}]}

.PHONY: help serve test test-all test-compiled lint bench fuzz soak interpreted compiled schema clean
.PHONY: test-versions gpu-wheels test-gpu bench-gpu rehearse-gpu
# Two pips at once would corrupt the environment.
.NOTPARALLEL:

help:
	@echo 'make serve          serve examples/quickstart on 127.0.0.1'
	@echo 'make test           run the unit and end-to-end tests'
	@echo 'make test-all       also those that need ML frameworks, peers, emulated clouds or a browser'
	@echo 'make test-compiled  run those of the request path on the compiled build'
	@echo 'make test-versions  serve on the oldest and newest Python, and the lowest dependencies (needs micromamba)'
	@echo 'make test-gpu       run the tests that need an NVIDIA GPU, on the PyTorch that $(PYTHON) has'
	@echo 'make bench-gpu      compare with bare PyTorch on that GPU'
	@echo 'make gpu-wheels     fetch what those two need on a machine without a network, into .whl'
	@echo 'make rehearse-gpu   run those two without a GPU, on stand-ins (needs micromamba)'
	@echo 'make lint           check style, types and layers'
	@echo 'make bench          compare with the real Triton (about 50 minutes; needs h2load)'
	@echo 'make fuzz           fuzz the parsers with atheris'
	@echo 'make soak           ten minutes of mixed traffic, with kills and reloads'
	@echo 'make schema         rebuild the protobuf schema from its .proto files'
	@echo 'make clean          remove the virtual environment and caches'

serve: $(COMPILED_STAMP)
	@printf '\n%s\n\n  %s %s\n\n' 'Once the server is ready, try this in another terminal:' \
		'curl 127.0.0.1:$(HTTP_PORT)/v2/models/normalize/infer -d' \''$(EXAMPLE_REQUEST)'\'
	@$(IN_compiled) exec $(BIN)/despina serve --model-repository examples/quickstart \
		--http-address 127.0.0.1 --http-port $(HTTP_PORT) \
		--grpc-address 127.0.0.1 --grpc-port $(GRPC_PORT) \
		--metrics-address 127.0.0.1 --metrics-port $(METRICS_PORT)

test: $(STAMP)-group-test $(BUILD)
	$(PYTEST) $(or $(TESTS),$(QUICK_TESTS)) $(ARGS)

test-all: $(STAMP)-group-test-all $(BUILD)
	$(PYTEST) $(TESTS) $(ARGS)

test-compiled:
	$(MAKE) test BUILD=compiled TESTS='$(REQUEST_PATH_TESTS)'
	DESPINA_TEST_FLAGS=--io-workers=2 $(MAKE) test BUILD=compiled TESTS='$(PORT_TESTS)'

test-versions: $(STAMP)-group-versions
	PYTHONPATH=. $(BIN)/python scripts/check_versions.py

# Two versions of one package would stop the install, so the old wheels go, but only once the new are here.
gpu-wheels:
	@rm -rf build/wheels && mkdir -p build
	@sed '$(if $(filter 3.10 3.10.%,$(GPU_PYTHON_VERSION)),/; python_version/d,s/; python_version.*//)' scripts/gpu/wheels.txt >build/wheels.txt
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --implementation cp \
		--python-version $(GPU_PYTHON_VERSION) $(GPU_PLATFORMS) --requirement build/wheels.txt --dest build/wheels
	@rm -rf .whl && mv build/wheels .whl
	@du -sh .whl

# These two use no virtual environment, which would hide the machine's PyTorch.
test-gpu:
	@$(ON_GPU) tests.hardware $(ARGS)

bench-gpu:
	@$(ON_GPU) bench.gpu $(ARGS)

rehearse-gpu:
	scripts/gpu/rehearse

lint: $(STAMP)-group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --exclude 'bench/(gpu|workloads|peers/programs)/' bench
	$(BIN)/lint-imports

bench: $(STAMP)-group-bench $(STAMP)-group-examples $(STAMP)-group-tensorflow interpreted compiled
	@$(IN_compiled) $(BIN)/python -m bench $(ARGS)

fuzz: $(STAMP)-group-fuzz $(BUILD)
	@$(IN_$(BUILD)) $(BIN)/python -m tests.fuzz $(ARGS)

soak: $(STAMP)-group-bench $(BUILD)
	@$(IN_$(BUILD)) $(BIN)/python -m tests.soak $(ARGS)

# As pip does for an installed package. Under PYTHONDONTWRITEBYTECODE, every server would compile it again.
interpreted: $(STAMP)-pip
	@$(BIN)/python -m compileall -q src

compiled: $(COMPILED_STAMP)
	@test -f $(COMPILED_STAMP)

schema: $(STAMP)-group-schema
	$(BIN)/python scripts/build_schema.py

clean:
	if [ -f "$(VENV)/pyvenv.cfg" ]; then rm -rf "$(VENV)"; fi
	rm -rf build dist .hypothesis .*_cache
	find bench examples scripts src tests -name __pycache__ -prune -exec rm -rf {} +

$(STAMP)-pip:
	@$(PYTHON) -c 'import sys; sys.exit("Despina needs Python 3.10+: set PYTHON" if sys.version_info < (3, 10) else 0)'
	@echo 'Making a virtual environment in $(VENV) ...'
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(INSTALL) 'pip>=25.1'
	@touch $@

$(STAMP)-base: pyproject.toml $(STAMP)-pip
	@echo 'Installing the dependencies into $(VENV) ...'
	@DESPINA_COMPILE=0 $(INSTALL) --editable .
	@touch $@

$(COMPILED_STAMP): $(SOURCE) | $(STAMP)-base
	@echo 'Compiling the request path, which takes about a minute on two cores ...'
	@rm -rf '$(COMPILED)' $(STAMP)-compiled-*
	@$(INSTALL) --no-deps --target '$(COMPILED)' .
	@if $(IN_compiled) $(BIN)/python -m despina --version | grep -q '(compiled)'; then touch $@; else \
		echo 'It could not be compiled, so it runs interpreted. docs/how-to/installing.md says what compiling needs.'; fi

$(STAMP)-group-%: pyproject.toml $(STAMP)-pip
	DESPINA_COMPILE=0 $(INSTALL) --editable '.[onnx]' --group $*
	@touch $@ $(STAMP)-base

# Needs only Python 3.10+ and make. Each target installs what it uses into $(VENV), once.

PYTHON ?= python3
VENV ?= .venv
HTTP_PORT ?= 8000
GRPC_PORT ?= 8001
METRICS_PORT ?= 8002
# The tests spend much of their time waiting for servers. 0 runs them in pytest's own process.
TEST_PROCESSES ?= 3
# Passed on by test, bench, fuzz and soak: make test ARGS='-k batch'
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
STAMP := $(VENV)/.installed
EXAMPLE_REQUEST := {"inputs": [{"name": "VECTOR", "datatype": "FP32", "shape": [1, 2], "data": [3, 4]}]}

.PHONY: help serve test test-gpu lint bench fuzz soak bytecode schema clean
# Two pips at once would corrupt the environment.
.NOTPARALLEL:

help:
	@echo 'make serve    serve examples/quickstart on 127.0.0.1'
	@echo 'make test     run the tests'
	@echo 'make test-gpu run those that need an NVIDIA GPU, and a CUDA build of each framework'
	@echo 'make lint     check style, types and layers'
	@echo 'make bench    compare with the real Triton (about 30 minutes; needs h2load)'
	@echo 'make fuzz     fuzz the parsers with atheris'
	@echo 'make soak     ten minutes of mixed traffic, with kills and reloads'
	@echo 'make schema   rebuild the protobuf schema from its .proto files'
	@echo 'make clean    remove the virtual environment and caches'

serve: $(STAMP)-base
	@printf '\n%s\n\n  %s %s\n\n' 'Once the server is ready, try this in another terminal:' \
		'curl 127.0.0.1:$(HTTP_PORT)/v2/models/normalize/infer -d' \''$(EXAMPLE_REQUEST)'\'
	@exec $(BIN)/despina serve --model-repository examples/quickstart \
		--http-address 127.0.0.1 --http-port $(HTTP_PORT) \
		--grpc-address 127.0.0.1 --grpc-port $(GRPC_PORT) \
		--metrics-address 127.0.0.1 --metrics-port $(METRICS_PORT)

test: $(STAMP)-group-test bytecode
	$(BIN)/python -m pytest --numprocesses $(TEST_PROCESSES) --dist loadfile $(ARGS)

test-gpu: $(STAMP)-group-test
	$(BIN)/python -m pytest -m gpu tests/hardware $(ARGS)

lint: $(STAMP)-group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy bench/*.py
	$(BIN)/lint-imports

bench: $(STAMP)-group-bench $(STAMP)-group-examples bytecode
	@$(BIN)/python -m bench $(ARGS)

fuzz: $(STAMP)-group-fuzz
	@$(BIN)/python -m tests.fuzz $(ARGS)

soak: $(STAMP)-group-bench bytecode
	@$(BIN)/python -m tests.soak $(ARGS)

# As pip does for an installed package. Under PYTHONDONTWRITEBYTECODE, every server would compile it again.
bytecode: $(STAMP)-pip
	@$(BIN)/python -m compileall -q src

schema: $(STAMP)-group-schema
	$(BIN)/python scripts/build_schema.py

clean:
	if [ -f "$(VENV)/pyvenv.cfg" ]; then rm -rf "$(VENV)"; fi
	rm -rf build dist .hypothesis .*_cache
	find bench examples scripts src tests -name __pycache__ -prune -exec rm -rf {} +

$(STAMP)-pip:
	@$(PYTHON) -c 'import sys; sys.exit("Despina needs Python 3.10+: set PYTHON" if sys.version_info < (3, 10) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@

$(STAMP)-base: pyproject.toml $(STAMP)-pip
	$(INSTALL) --editable .
	@touch $@

$(STAMP)-group-%: pyproject.toml $(STAMP)-pip
	$(INSTALL) --editable '.[onnx]' --group $*
	@touch $@

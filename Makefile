PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard model/kernels/native/*)
KERNEL_TESTS := --noconftest tests/model/kernels --ignore tests/model/kernels/test_other_builds.py

.PHONY: run test test-clients test-schemathesis test-asan test-tsan soak lint bench docker-test

run: $(VENV)/.installed  ## Serve a model: make run ARGS="SOURCE --quant q4_0"
	$(BIN)/hloserve serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-clients: $(VENV)/.installed-dev  ## Agent frameworks, guidellm and lm-eval, in an environment of their own.
	$(PYTHON) -m venv $(VENV)/clients
	$(VENV)/clients/bin/pip install --no-compile --requirement tests/server/clients/requirements.txt
	CLIENTS_VENV=$(VENV)/clients $(BIN)/pytest -m slow tests/server/api/test_frameworks.py $(ARGS)

test-schemathesis: $(VENV)/.installed-dev  ## Generated requests to every route. EXAMPLES is the number for each.
	$(BIN)/pytest -m slow --capture=no tests/server/api/test_schemathesis.py $(ARGS)

test-asan: $(VENV)/.installed-dev  ## The kernels' tests under AddressSanitizer.
	$(BIN)/python -m tests.sanitize address $(KERNEL_TESTS) $(ARGS)

test-tsan: $(VENV)/.installed-dev  ## The same under ThreadSanitizer, with one instruction set.
	$(BIN)/python -m tests.sanitize thread $(KERNEL_TESTS) -k "not were_built" $(ARGS)

soak: $(VENV)/.installed-dev  ## 50,000 requests of every kind, with bad clients among them.
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev  ## Needs LLAMA_CPP: the folder of llama.cpp's programs.
	$(BIN)/python -m benchmarks.speed --llama-cpp "$(LLAMA_CPP)" $(ARGS)

docker-test:
	deploy/test-image.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[dev]"
	touch $@ $(VENV)/.installed

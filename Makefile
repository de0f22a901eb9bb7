PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard model/kernels/native/*)

.PHONY: run test lint bench docker-test

run: $(VENV)/.installed  ## Serve a model: make run ARGS="SOURCE --quant q4_0"
	$(BIN)/hloserve serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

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

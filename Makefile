PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard model/kernels/native/*)
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile
KERNEL_TESTS := --noconftest tests/model/kernels --ignore tests/model/kernels/test_other_builds.py
NEWEST_PYTHON ?= 3.13
NEWEST := build/newest
# Those that lean most on JAX, XLA, Pallas, Flax and Orbax.
NEWEST_TESTS ?= tests/checkpoints/test_orbax.py tests/hlo/coreml/test_programs.py tests/hlo/test_read.py \
	tests/hlo/test_indices.py tests/hlo/compile/test_tuner.py tests/model/accelerators/test_lowering.py \
	tests/model/kernels/test_command_buffer.py tests/server/api/test_tgi.py

.PHONY: run test test-newest test-clients test-schemathesis test-asan test-tsan fuzz soak lint bench constraints docker-test

run: $(VENV)/.installed  ## Serve a model: make run ARGS="SOURCE --quant q4_0"
	$(BIN)/hloserve serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) $(ARGS)

# conda-forge has PyTorch without CUDA, which saves gigabytes. The main job runs on the package as a user installs it.
test-newest:  ## The main job and some tests on a newer Python, with the newest versions allowed. Needs micromamba.
	rm -rf $(NEWEST)
	micromamba create --yes --quiet --prefix ./$(NEWEST) --channel conda-forge python=$(NEWEST_PYTHON) pip "pytorch=*=cpu*"
	$(NEWEST)/bin/pip install --quiet --no-compile .
	$(NEWEST)/bin/pip list | grep -E "^(jax|jaxlib|flax) "
	HLOSERVE_CACHE=$(abspath $(NEWEST))/cache \
		$(NEWEST)/bin/python tests/main_job.py $(wildcard ../shared/dumps/llama2_7b_prefill.mlir)
	$(NEWEST)/bin/pip install --quiet --no-compile --editable ".[dev]"
	$(NEWEST)/bin/$(PYTEST) $(NEWEST_TESTS) $(ARGS)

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

fuzz: $(VENV)/.installed-dev  ## Random graphs, tuned and not, against NumPy. ARGS is their number and the first seed.
	$(BIN)/python -m tests.hlo.compile.fuzzer $(or $(ARGS),20000)

soak: $(VENV)/.installed-dev  ## 60,000 requests of every kind, with bad clients among them.
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev  ## Needs LLAMA_CPP: the folder of llama.cpp's programs.
	$(BIN)/python -m benchmarks.speed --llama-cpp "$(LLAMA_CPP)" $(ARGS)

constraints: | $(BIN)/python  ## Renews the versions that the Docker image installs.
	$(BIN)/pip install uv
	PATH="$(abspath $(BIN)):$$PATH" deploy/renew-constraints.sh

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

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/built)),$(BIN)/python,$(PYTHON))
# A CUDA build of torch brings its own Triton, so constraints.txt cannot pin one. A CPU build gets the first of these.
TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
WITH_NEWEST_TRITON := PYTHONPATH=$(abspath build/triton-$(NEWEST_TRITON))
# Most tests wait for processes or run one Python thread, so several run at once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
PACKAGES := launch coordinator gpu_worker cpu_worker shm protocols process client store models layers moe \
	weights tokenizer convert quality kernels
NATIVE := $(shell find shm kernels tests -name '*.cpp' -o -name '*.hpp')
WEB_PAGE := coordinator/web/static
PRETTIER := build/node/node_modules/.bin/prettier --print-width 120 --log-level warn
# An editable install lists its modules, so adding or removing one installs again.
MODULES := .venv/modules-$(firstword $(shell find $(PACKAGES) -name '*.py' | sort | cksum))

# The tests start hundreds of Pythons, each of which would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat setup test test-slow test-cuda test-newest-triton test-compile test-sweeps test-floors
.PHONY: gpu-check test-cluster test-web test-granite test-install test-clients test-llama-cpp bench
.PHONY: lint format lint-web format-web

chat: setup
	$(BIN)/rapidmoe-launch --chat

setup: .venv/built

test: setup
	$(PYTEST) -n 2 --dist loadfile

# Many of these wait for a timeout.
test-slow: setup
	$(PYTEST) -n 3 --dist worksteal -m 'slow and not sweep'

test-cuda: setup
	$(PYTEST) -n 2 --dist worksteal -m 'cuda and not sweep' tests/cuda

test-newest-triton: setup build/triton-$(NEWEST_TRITON)
	$(WITH_NEWEST_TRITON) $(PYTEST) -m cuda tests/cuda/test_selftest.py -k every_operation

# The newest huggingface_hub registers a pytest plugin that the lowest lacks. Only the files with marked tests are
# collected, as others import packages that need newer versions.
test-floors: setup build/floors/installed
	PYTHONPATH=$(abspath build/floors) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p pytest_timeout -m floors \
		$(shell grep -rl --include='test_*.py' mark.floors tests)

test-compile: setup
	$(PYTEST) -m 'compile and not sweep' tests/cuda/test_compile.py

# Run it after any change to kernels/.
test-sweeps: setup build/triton-$(NEWEST_TRITON)
	$(PYTEST) -n 2 --dist worksteal -m 'sweep and cuda'
	$(WITH_NEWEST_TRITON) $(PYTEST) -n 2 --dist worksteal -m 'cuda and not sweep'
	$(BIN)/pytest -m 'sweep and not cuda'
	$(BIN)/python gpu_check --simulate serving bench-deepseek bench-qwen bench-types

# It must work offline, so it does not run `setup`.
gpu-check:
	$(INSTALLED) gpu_check --recipe $(or $(RECIPE),neuron) $(ARGS)

test-cluster: setup
	$(PYTEST) -m cluster

# Chromium must be on the PATH.
test-web: setup
	$(PYTEST) -n 2 --dist loadfile -m browser tests/coordinator/web

test-granite: setup
	$(BIN)/pytest -m 'granite and not sweep' -s tests/test_real_granite.py

test-install: setup
	$(BIN)/pytest -m install tests/test_install.py

test-clients: setup build/clients/installed
	$(PYTEST) -m clients tests/clients

bench: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/speed $(ARGS)

# LLAMA_CPP names llama.cpp's source folder; llama-quantize and llama-gguf-split must be on the PATH.
test-llama-cpp: setup
	$(BIN)/pytest -m llama_cpp

# mypy and import-linter need the folders under their installed name, so they get a folder of links.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	rm -rf build/links && mkdir -p build/links/rapidmoe && ln -s $(abspath $(PACKAGES)) build/links/rapidmoe
	cd build/links && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p rapidmoe
	cd build/links && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../mypy ../../gpu_check/*.py
	cd build/links && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

# Only these two need Node.js. The page's types are in comments, so it is served as it is written.
lint-web: build/node/installed
	build/node/node_modules/.bin/tsc --project tsconfig.json
	$(PRETTIER) --check $(WEB_PAGE)

format-web: build/node/installed
	$(PRETTIER) --write $(WEB_PAGE)

build/node/installed:
	npm install --prefix $(@D) --silent --ignore-scripts --no-audit --no-fund --no-update-notifier \
		typescript@5.9.3 prettier@3.6.2
	@touch $@

build/triton-%: | .venv/created
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ triton==$*

# Resolving dependencies would take most of a minute, so tests/test_floors.py checks that these versions agree.
build/floors/installed: pyproject.toml tests/support/floors.py | .venv/built
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary :all: --target $(@D) \
		$$($(BIN)/python -P tests/support/floors.py)
	@touch $@

# These clients need other versions of some of our dependencies, so they get an environment of their own.
build/clients/installed: tests/clients/requirements.txt | .venv/created
	rm -rf $(@D)
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps --no-compile --requirement $<
	@touch $@

.venv/created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("RapidMoE needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core pybind11 cmake ninja
	@touch $@

$(MODULES): .venv/created
	@rm -f .venv/modules-* && touch $@

.venv/built: $(MODULES) $(NATIVE) CMakeLists.txt pyproject.toml constraints.txt
	@echo "Installing dependencies and building the extension; the first time takes a few minutes."
	@PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --constraint constraints.txt \
		-C build-dir=build/native -C install.strip=false -C cmake.define.RAPIDMOE_DEVELOP=ON --editable '.[dev,ray]'
	@$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet triton==$(TRITON)
	@touch $@

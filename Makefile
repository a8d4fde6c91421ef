# Each target sets up all that it needs, in .venv and .build. ARGS goes to the command: make test ARGS='--backend cpu'

PYTHON ?= python3
VENV ?= .venv
SANITIZER ?= compute-sanitizer
BIN := $(VENV)/bin

.PHONY: demo test architectures test-aiter test-vllm lint sanitize

demo: $(VENV)/.has-models
	$(BIN)/bimetal demo $(ARGS)

test: $(VENV)/.has-test
	.ci/install-test-tools $(BIN)/python
	$(BIN)/python -m pytest -n auto --maxprocesses 16 --dist worksteal $(ARGS)

# Runs AITER's present objects on the emulator: make test-aiter AITER=path/to/its/checkout
test-aiter: $(VENV)/.has-test
	.ci/install-test-tools $(BIN)/python
	$(BIN)/python -m pytest tests/ops/aiter/with_checkout.py $(ARGS)

architectures: $(VENV)/.has-test
	$(BIN)/python -m tests.integrations.architectures $(ARGS)

test-vllm: $(VENV)/.has-test
	.ci/install-vllm $(BIN)/python
	.build/vllm/bin/python -m pytest tests/integrations/vllm/engine $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	git ls-files -z '*.hip' '*.h' '*.cuh' '*.cu' '*.cpp' | xargs -0 $(BIN)/clang-format --dry-run --Werror

# Without torch's caching allocator, every tensor ends where its allocation does. The bindings probe the driver for
# functions that it may lack, which would be reported as API errors.
sanitize: export BIMETAL_CACHE_DIR = .build/kernels
sanitize: $(VENV)/.has-test
	@command -v $(SANITIZER) >/dev/null || { echo "$(SANITIZER) was not found: it comes with the CUDA toolkit"; exit 1; }
	$(BIN)/python -m tests.kernel_families --compile-only
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool $$tool --report-api-errors no --error-exitcode 1 \
	    $(BIN)/python -m tests.kernel_families || exit 1; \
	done

$(VENV)/.has-%: pyproject.toml .ci/install
	.ci/install $(PYTHON) $(VENV) $*
	touch $@

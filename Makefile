# Each target makes its own environment under .venv/. That uses the PyTorch of $(PYTHON) if there
# is one. To choose another: make test TORCH=2.13.0
PYTHON ?= python3
TORCH ?=
INTERPRETED ?=
MATRIX ?= 2.8.0 2.10.0 2.13.0 2.16.0

ENV := .venv/$(or $(TORCH),default)
BIN := $(ENV)/bin
PREPARE := $(PYTHON) scripts/environment.py
LAUNCHER := src/steadfuse/runtime/_launcher.so

.PHONY: demo test lint bench wheel matrix clean

demo: $(ENV)/.has-demo
	$(BIN)/steadfuse demo $(ARGS)

bench: $(ENV)/.has-bench
	$(BIN)/steadfuse bench $(ARGS)

# Without a GPU, the first run tests the reference and compiles the kernels; the second runs them.
test: $(ENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 16 $(ARGS)
	$(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())' \
		|| TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 16 $(ARGS) $(INTERPRETED)

lint: $(ENV)/.has-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*
	$(BIN)/lint-imports
	$(BIN)/torch-abi-audit --verbose --check torch $(LAUNCHER)
	$(BIN)/torch-abi-audit --json $(LAUNCHER) | grep '"min_torch_version": "2.10.0"'

wheel: $(ENV)/.has-demo
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# One wheel, unchanged, under each PyTorch. 2.8 needs PYTHON=python3.13 or older.
matrix: wheel
	set -e; for version in $(MATRIX); do \
		env=.venv/matrix-$$version; \
		$(PREPARE) $$env --torch $$version --triton --install "$$(ls dist/*.whl)[test]"; \
		$$env/bin/pip install --quiet --force-reinstall --no-deps dist/*.whl; \
		$$env/bin/steadfuse doctor; \
		$$env/bin/pytest -q -n auto --maxprocesses 16; \
		TRITON_INTERPRET=1 $$env/bin/pytest -q -n auto --maxprocesses 16 \
			tests/runtime tests/contract tests/multi_tensor tests/optim; \
	done

clean:
	rm -rf .venv build dist $(LAUNCHER)

$(ENV)/.has-%: pyproject.toml setup.py $(wildcard csrc/*)
	$(PREPARE) $(ENV) --torch '$(TORCH)' \
		$(if $(filter demo,$*),--install -e .,--triton --install -e '.[$*]')
	touch $@

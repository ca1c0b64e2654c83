PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
COMPATIBLE_EXTRAS := cuda,dev,onnx,serve,tfds,tpu
# Only the modules that the tests import are compiled, and then once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint resolve

demo: .venv/installed
	$(BIN)/svcil --config configs/digits.yaml --output runs/demo --fresh

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Resolves the extras together, and hence every subset, from package metadata. bench and cuml
# conflict over cuBLAS, so each gets its own resolution. Only pyvips and promise, which need no
# compiler, may lack wheels. EXCLUDE lists packages to skip.
resolve: .venv/installed-dev
	printf '%s\n' $(EXCLUDE) >.venv/excludes.txt
	for extra in bench cuml; do \
		$(BIN)/uv pip compile --quiet pyproject.toml --extra $$extra,$(COMPATIBLE_EXTRAS) \
			--python $(BIN)/python --python-platform x86_64-manylinux_2_34 --prerelease disallow \
			--only-binary :all: --no-binary pyvips --no-binary promise \
			--tls-ca-store system --excludes .venv/excludes.txt >.venv/resolved-$$extra.txt || exit; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed

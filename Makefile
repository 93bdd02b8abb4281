PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
SYNC := $(UV) sync --quiet --locked --inexact
REQUIREMENTS := setup.cfg pyproject.toml uv.lock .python-version

unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest docs benchmark

demo: .venv/installed
	$(BIN)/python run_recbole.py --model=PSGE --dataset=ml-100k --rank=20

test: .venv/installed-test .venv/recbole-1.2.0
	$(MAKE) --no-print-directory --jobs=2 pytest lint docs

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-test .venv/recbole-1.2.0
	$(BIN)/pytest -n 2 --dist worksteal

# Writes build/site. Strict mode ignores griffe's docstring warnings, so grep rejects them.
docs: .venv/installed-test
	$(BIN)/python scripts/generate_docs.py
	$(BIN)/zensical build --clean --strict 2> build/docs.log || { cat build/docs.log; exit 1; }
	! grep '^griffe:' build/docs.log

# make benchmark ARGS="--data_path DIR"
benchmark: .venv/installed-benchmark .venv-implicit/installed
	$(BIN)/python -m benchmarks $(ARGS)

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet --quiet uv==0.14.1

.venv/installed: $(REQUIREMENTS) | $(UV)
	$(SYNC)
	$(BIN)/python -m compileall -q recbole_spectral
	touch $@

.venv/installed-benchmark: .venv/installed
	$(SYNC) --extra benchmark
	touch $@

# The tests import a small part of the installed modules, and Python compiles only that part.
.venv/installed-test: $(REQUIREMENTS) | $(UV)
	$(SYNC) --extra test --no-compile-bytecode
	touch $@

# The release that pip resolves. One test compares it with the locked release.
.venv/recbole-1.2.0: | .venv/installed-test
	$(UV) pip install --quiet --no-deps --python $(BIN)/python --target $@ recbole==1.2.0

# implicit has no wheel for Python 3.15.
.venv-implicit/installed: | $(UV)
	$(UV) venv --quiet --clear --no-project --python 3.14 $(@D)
	$(UV) pip install --quiet --python $(@D) implicit==0.7.3
	touch $@

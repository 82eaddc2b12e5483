PYTHON ?= python3
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: demo test lint

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

# The tests are many small fits, which gain from processes and not from threads.
test: .venv/installed-dev
	$(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installs the package with the extra named by %, at the tested versions.
.venv/installed-%: setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

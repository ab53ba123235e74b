PYTHON ?= python3
VENV ?= .venv
EXTRAS = torch,images,dev
OLD_VENV = $(VENV)-spark35

# Runs a command with the environment's Python, also in Spark's workers, and with a suitable Java.
RUN = scripts/with-java env PATH="$(abspath $(VENV))/bin:$$PATH" PYSPARK_PYTHON="$(abspath $(VENV))/bin/python"

.PHONY: demo test test-keras-on-torch lint bench docs

demo: $(VENV)/.installed
	$(RUN) python examples/digits.py

test: $(VENV)/.installed
	$(RUN) pytest $(TESTS)

test-keras-on-torch: $(VENV)/.installed
	$(RUN) KERAS_BACKEND=torch pytest -k "keras and not notebook" $(TESTS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.installed
	$(RUN) python -m benchmarks $(BENCH)

docs: $(VENV)/.installed
	$(VENV)/bin/python scripts/param_reference.py > docs/params.md

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

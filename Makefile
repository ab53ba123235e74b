PYTHON ?= python3
VENV ?= .venv
EXTRAS = torch,images,test,dev
CONSTRAINTS = constraints.txt

# Runs a command with the environment's Python, also in Spark's workers, and with a suitable Java.
RUN = scripts/with-java env PATH="$(abspath $(VENV))/bin:$$PATH" PYSPARK_PYTHON="$(abspath $(VENV))/bin/python"

.PHONY: demo test test-keras-on-torch test-spark35 lint bench docs

demo: $(VENV)/.installed
	$(RUN) python examples/digits.py

test: $(VENV)/.installed
	$(RUN) pytest $(TESTS)

test-keras-on-torch: $(VENV)/.installed
	$(RUN) KERAS_BACKEND=torch pytest -k "keras and not notebook" $(TESTS)

# Petastorm and the shared suite on the old stack, in an environment of its own.
test-spark35:
	$(MAKE) test VENV=$(VENV)-spark35 CONSTRAINTS=constraints-spark35.txt \
		EXTRAS=petastorm,torch,keras,images,test \
		TESTS="--ignore tests/torch --ignore tests/keras --ignore tests/test_docs.py \
		-k 'not keras or test_petastorm or format_version' $(TESTS)"

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.installed
	$(RUN) python -m benchmarks $(BENCH)

docs: $(VENV)/.installed
	$(VENV)/bin/python scripts/param_reference.py > docs/params.md

$(VENV)/.installed: setup.cfg $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint $(CONSTRAINTS) --editable ".[$(EXTRAS)]"
	touch $@

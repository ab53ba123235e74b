PYTHON ?= python3
VENV ?= .venv
EXTRAS = torch,connect,huggingface,images,mlflow,onnx,test,dev
CONSTRAINTS = constraints.txt

# The last stack on which Petastorm reads, in an environment of its own.
ON_SPARK35 = VENV=$(VENV)-spark35 CONSTRAINTS=constraints-spark35.txt EXTRAS=petastorm,torch,keras,images,test

# Runs a command with the environment's Python, also in Spark's workers, and with a suitable Java.
RUN = scripts/with-java env PATH="$(abspath $(VENV))/bin:$$PATH" PYSPARK_PYTHON="$(abspath $(VENV))/bin/python"

.PHONY: demo test test-keras test-keras-on-torch test-spark35 test-cluster chaos
.PHONY: test-wheel installed spark35 lint bench bench-petastorm docs

demo: $(VENV)/.installed
	$(RUN) python examples/digits.py

# PyTorch, and all that the frameworks share.
test: $(VENV)/.installed
	$(RUN) pytest -k "not keras" $(TESTS)

test-keras: $(VENV)/.installed
	$(RUN) pytest -k keras $(TESTS)

# These leave out what neither Keras's backend nor Spark's version can change.
test-keras-on-torch: $(VENV)/.installed
	$(RUN) KERAS_BACKEND=torch pytest -k "keras and not docs" --ignore tests/horovod \
		--ignore tests/tracking --ignore tests/contract/test_parquet.py $(TESTS)

test-spark35:
	$(MAKE) test $(ON_SPARK35) \
		TESTS="--ignore tests/torch --ignore tests/keras --ignore tests/test_docs.py \
		--ignore tests/contract/test_pace.py --ignore tests/contract/test_recovery.py \
		--ignore tests/horovod/test_keras.py --ignore tests/cluster/test_run.py \
		-k 'not keras or test_petastorm.py or format_version' $(TESTS)"

# The wheel, alone with each framework in an environment outside the checkout.
INSTALLED = $(or $(TMPDIR),/tmp)/spark-dl-ml-installed-$(shell id -u)
test-wheel: installed
	$(RUN) INSTALLED=$(INSTALLED) pytest tests/deployed/test_installed.py

# `FROM=git+file://localhost$PWD` installs from that URL instead.
installed: $(VENV)/.installed
	scripts/install-clean $(VENV)/bin/python $(INSTALLED) $(FROM)

spark35:
	$(MAKE) $(VENV)-spark35/.installed $(ON_SPARK35)

# Separate executors, Spark Connect, and separate hosts in network namespaces, which need root.
ON_HOSTS = python -m tests.deployed.hosts
test-cluster: $(VENV)/.installed
	$(RUN) pytest tests/deployed/test_executors.py
	$(RUN) pytest tests/deployed/test_connect.py
	$(RUN) $(ON_HOSTS) pytest tests/deployed/test_hosts.py
	$(RUN) $(ON_HOSTS) pytest tests/deployed/test_chaos.py

chaos: $(VENV)/.installed
	$(RUN) CHAOS_FAULTS=20 $(ON_HOSTS) pytest -v -rP --show-capture=stdout tests/deployed/test_chaos.py

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.installed
	$(RUN) python -m benchmarks $(BENCH)
	$(if $(BENCH),,$(MAKE) bench-petastorm)

bench-petastorm:
	$(MAKE) bench $(ON_SPARK35) BENCH=readers

docs: $(VENV)/.installed
	$(VENV)/bin/python scripts/param_reference.py > docs/params.md

$(VENV)/.installed: setup.cfg $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint $(CONSTRAINTS) --editable ".[$(EXTRAS)]"
	touch $@

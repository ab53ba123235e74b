export PYTHON ?= python3
VENV ?= .venv
EXTRAS = torch,connect,huggingface,images,mlflow,onnx,test,dev
CONSTRAINTS = constraints.txt

# uv leaves it to Python to compile what is imported, and every worker would do so again.
unexport PYTHONDONTWRITEBYTECODE

# The last stack on which Petastorm reads, in an environment of its own.
ON_SPARK35 = VENV=$(VENV)-spark35 CONSTRAINTS=constraints-spark35.txt EXTRAS=petastorm,torch,keras,images,test

# Runs a command with the environment's Python, also in Spark's workers, and with a suitable Java.
RUN = scripts/with-java env PATH="$(abspath $(VENV))/bin:$$PATH" PYSPARK_PYTHON="$(abspath $(VENV))/bin/python"

# A lane is the tests with some markers, which pyproject.toml explains. It leaves out the slow
# ones, unless SLOW=1 asks for those alone or ALL=1 for both.
SPEED = $(if $(ALL),,$(if $(SLOW), and slow, and not slow))
lane = pytest -m "($(1))$(SPEED)$(if $(ONLY), and $(ONLY))"
USUAL = not gpu and not docs

# Some lanes repeat tests on another stack. They run the cases $(2), or all with SLOW=1 or ALL=1.
repeated = pytest $(if $(SLOW)$(ALL),-m "$(1)",$(2))

# Makes the targets on two cores: one starts with the first target, and the other with the last.
in_halves = scripts/with-java scripts/beside $(foreach each,$(1),"$(MAKE) $(each)")

# Spark leaves a second core idle, so a lane's tests that need no Spark run beside those that do.
halved = $(if $(ONLY)$(TESTS),$(1),$(call in_halves,$@-with-spark $@-without-spark))

# Those that mind a busy machine come first, and those without Spark last.
LANES = test-cluster test-with-spark test-docs test-heavy-with-spark test-keras-with-spark \
	test-wheel test-spark35 test-keras-on-torch test-simulated-gpu \
	test-heavy-without-spark test-keras-without-spark test-without-spark

MAKEFLAGS += --no-print-directory
.PHONY: test test-heavy test-keras test-keras-on-torch test-spark35 test-simulated-gpu test-docs
.PHONY: test-cluster test-wheel check test-slow test-all test-gpu test-oldest test-stores chaos
.PHONY: demo example core lane repeat-on-spark35 installed lint bench bench-petastorm params api

demo:
	$(MAKE) example VENV=$(VENV)-demo EXTRAS=demo CONSTRAINTS=constraints-demo.txt

example: $(VENV)/.installed
	$(RUN) python examples/digits.py $(DEVICE)

# PyTorch, and all that the frameworks share.
test: $(VENV)/.installed
	$(call halved,$(RUN) $(call lane,$(USUAL) and not keras and not heavy) $(TESTS))

test-heavy: $(VENV)/.installed
	$(call halved,$(RUN) $(call lane,$(USUAL) and not keras and heavy) $(TESTS))

test-keras: $(VENV)/.installed
	$(call halved,$(RUN) $(call lane,$(USUAL) and keras) $(TESTS))

%-with-spark:
	$(MAKE) $* ONLY=spark

%-without-spark:
	$(MAKE) $* ONLY='not spark'

KERAS_CASE = tests/keras/test_steps.py::test_a_custom_train_step_with_two_optimizers_equals_plain_fit
test-keras-on-torch: $(VENV)/.installed
	$(RUN) KERAS_BACKEND=torch $(call repeated,$(USUAL) and keras and any_backend,$(KERAS_CASE)) $(TESTS)

test-docs: $(VENV)/.installed
	$(RUN) $(call lane,docs) $(TESTS)

test-spark35:
	$(MAKE) repeat-on-spark35 $(ON_SPARK35)

SPARK35_CASES = "tests/ml/test_saving.py::test_a_model_comes_back_whole_from_any_path[torch]" \
	"tests/frames/test_petastorm.py::test_uneven_partitions_on_two_workers_equal_plain_training[torch]"
repeat-on-spark35: $(VENV)/.installed
	$(RUN) $(call repeated,spark35_only or any_spark and not keras,$(SPARK35_CASES)) $(TESTS)

lane: $(VENV)/.installed
	$(RUN) $(call lane,$(MARKERS)) $(TESTS)

test-simulated-gpu: $(VENV)/.installed
	$(RUN) python -m tests.simulated_gpu $(call lane,gpu) $(TESTS)

# PARTS="main w" picks some. SIMULATED=1 shows that it runs, on a machine without a GPU.
test-gpu: $(VENV)/.installed
	$(RUN) $(if $(SIMULATED),python -m tests.simulated_gpu) python -m tests.gpu $(PARTS)

check: $(VENV)/.installed
	$(call in_halves,$(LANES) lint)

test-slow: $(VENV)/.installed
	SLOW=1 $(call in_halves,$(LANES))

test-all:
	$(MAKE) -k -j1 check test-slow

# The wheel, alone with each framework in an environment outside the checkout.
INSTALLED = $(or $(TMPDIR),/tmp)/spark-dl-ml-installed-$(shell id -u)
test-wheel: installed
	$(RUN) INSTALLED=$(INSTALLED) $(call lane,not gpu) tests/deployed/test_installed.py

# `FROM=git+file://localhost$PWD` installs from that URL instead.
installed: $(VENV)/.installed
	scripts/install-clean $(VENV)/bin/python $(INSTALLED) "keras$(if $(SLOW)$(ALL), torch demo)" $(FROM)

# Separate executors, Spark Connect, and separate hosts in network namespaces, which need root.
ON_HOSTS = python -m tests.deployed.hosts
test-cluster: $(VENV)/.installed
	$(RUN) $(call lane,spark) tests/deployed/test_executors.py
	$(RUN) $(call lane,spark) tests/deployed/test_connect.py
	$(RUN) $(ON_HOSTS) $(call lane,spark) tests/deployed/test_chaos.py tests/deployed/test_hosts.py

# It installs the servers, and each one's tests start it.
STORES = $(VENV)-stores
test-stores: $(VENV)/.installed
	scripts/with-java scripts/install-stores $(VENV)/bin/python $(STORES)
	for store in hdfs minio azurite; do \
		$(RUN) STORES=$(STORES) STORE=$$store $(call lane,spark) tests/deployed/test_stores.py || exit; \
	done

# The contract's core on the oldest versions. Each stack is a download of several GB.
OLDEST_PYTHON ?= python3.10
NEWER_PYTHON ?= python3.12
oldest = VENV=$(VENV)-oldest$(1) CONSTRAINTS=constraints-oldest-spark$(1).txt PYTHON=$(2) \
	EXTRAS=torch,keras,images,mlflow,test$(3) ALL=1
ON_OLDEST40 = $(call oldest,40,$(NEWER_PYTHON),$(comma)connect$(comma)onnx)
comma = ,
SPLIT = $(patsubst %,tests/torch/strategies/test_%.py,strategies tensor_parallel pipeline)
# On CPUs it needs torch 2.7.
NO_FSDP = -k 'not (fsdp or axes or sharded)'
test-oldest:
	$(MAKE) core $(call oldest,35,$(OLDEST_PYTHON))
	$(MAKE) lane $(call oldest,35,$(OLDEST_PYTHON)) MARKERS="not gpu" TESTS="$(SPLIT) $(NO_FSDP)"
	$(MAKE) core $(ON_OLDEST40)
	$(MAKE) lane $(ON_OLDEST40) MARKERS="not gpu" TESTS="$(SPLIT)"
	$(MAKE) lane $(ON_OLDEST40) MARKERS="not keras" TESTS="tests/predict/test_onnx.py"
	$(MAKE) lane $(ON_OLDEST40) MARKERS="not keras" TESTS="tests/deployed/test_connect.py"

# The fixtures were saved with newer libraries, whose files older ones need not read.
CORE = tests/train/test_training.py tests/ml/fit/test_recovery.py tests/predict/test_steps.py \
	tests/ml/test_saving.py tests/ml/mlflow/test_models.py tests/tasks/test_tabular.py tests/cluster \
	-k "not format_version_1"
core: $(VENV)/.installed
	$(RUN) $(call lane,$(USUAL) and not keras) $(CORE)
	$(RUN) $(call lane,$(USUAL) and keras) $(CORE)

chaos: $(VENV)/.installed
	$(RUN) CHAOS_FAULTS=20 $(ON_HOSTS) pytest -v -rP --show-capture=stdout tests/deployed/test_chaos.py

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.installed
	$(if $(filter readers,$(BENCH)),,scripts/install $(VENV) --constraint $(CONSTRAINTS) --editable ".[bench]")
	$(RUN) python -m benchmarks $(BENCH)
	$(if $(BENCH),,$(MAKE) bench-petastorm)

bench-petastorm:
	$(MAKE) bench $(ON_SPARK35) BENCH=readers

# Writes all that follows from the Params' declarations.
params: $(VENV)/.installed
	$(VENV)/bin/python scripts/generate_from_params.py
	$(MAKE) api

api: $(VENV)/.installed
	$(VENV)/bin/python -m tests.test_public_api

$(VENV)/.installed: setup.cfg $(CONSTRAINTS)
	scripts/install $(VENV) --constraint $(CONSTRAINTS) --editable ".[$(EXTRAS)]"
	touch $@

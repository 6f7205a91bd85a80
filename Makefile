# Each target makes its own virtual environment, $(VENV)-*, the first time it runs.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
# The extra for the NVIDIA driver, if there is one. `GPU=` leaves it out.
GPU ?= $(shell nvidia-smi 2>/dev/null | sed -nE \
	's/.*CUDA (UMD )?Version: *12.*/cuda12/p; s/.*CUDA (UMD )?Version: *1[3-9].*/cuda13/p' | head -1)

EXTRAS_demo =
EXTRAS_test = test
EXTRAS_dev = test recipes dev
EXTRAS_h100 = test
EXTRAS_mock = test
# XLA's compiler for NVIDIA GPUs, without the libraries that running would need. Python 3.12 or later.
PACKAGES_h100 = jax==0.12.1 jax-cuda13-pjrt==0.12.1 jax-cuda13-plugin==0.12.1 \
	nvidia-cuda-nvcc nvidia-nvvm
PACKAGES_mock = jax==0.12.1
# KerasHub asks for TensorFlow, which its models do not need, so these come without what they ask for.
ALONE_dev = keras-hub==0.32.* tokenizers
# A worker that runs out of tests takes some of the other's, since a few files hold the longest.
# A test that hangs fails after ten minutes. Only a thread can end one that waits inside XLA.
BOTH_CORES = -q -n 2 --dist worksteal --timeout 600 --timeout-method thread
comma := ,
extras = $(if $(strip $1),[$(subst $() ,$(comma),$(strip $1))])

.PHONY: demo test test-slow test-h100 test-mock lint notebooks report

demo: $(VENV)-demo/ready
	$(VENV)-demo/bin/devplace demo

# Many tests start a new Python, which should find bytecode even where it may not write any.
test: $(VENV)-test/ready
	$(VENV)-test/bin/python -m compileall -q devplace
	$(VENV)-test/bin/python -m pytest $(BOTH_CORES) $(or $(TESTS),-m "not slow")

test-slow: $(VENV)-dev/ready
	$(VENV)-dev/bin/python -m pytest $(BOTH_CORES) -m slow

test-h100: GPU =
test-h100: $(VENV)-h100/ready
	DEVPLACE_STAND_IN=1 $(VENV)-h100/bin/python -m pytest $(BOTH_CORES) tests/test_h100.py

# MOCK is the folder of a mock CUDA driver, whose build.sh adds it to an environment. The tests then
# see two GPUs. Those about CUDA's runtime all run, and a spread of the others.
ON_CUDA = tests/test_allocator.py tests/test_cuda_paths.py tests/test_gpu_memory.py \
	tests/test_lanes.py tests/test_pacing.py
test-mock: GPU =
test-mock: $(VENV)-mock/ready
	$(or $(MOCK),$(error Give the mock driver's folder, as MOCK=path))/build.sh $(VENV)-mock
	. $(VENV)-mock/mockcuda/env.sh && export MOCKCUDA_DEVICES=2 MOCKCUDA_JITTER_US=100 && \
		python -m pytest $(BOTH_CORES) $(ON_CUDA) && \
		python -m pytest $(BOTH_CORES) -m "not slow" --every 7 $(ON_CUDA:%=--ignore=%)

lint: $(VENV)-dev/ready
	$(VENV)-dev/bin/ruff check .
	$(VENV)-dev/bin/ruff format --check .
	$(VENV)-dev/bin/mypy

# Each runs in a scratch folder, where it leaves its pictures. Its outputs are stored in it.
notebooks: $(VENV)-dev/ready
	scratch=$$(mktemp -d) && cp notebooks/*.ipynb $$scratch && \
		$(VENV)-dev/bin/jupyter execute --inplace $$scratch/*.ipynb && cp $$scratch/*.ipynb notebooks

report: $(VENV)-dev/ready
	$(VENV)-dev/bin/python benchmarks/report.py $(REPORT)

$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --disable-pip-version-check \
		-e ".$(call extras,$(EXTRAS_$*) $(GPU))" "$(JAX)" $(PACKAGES_$*)
	$(if $(ALONE_$*),$(@D)/bin/python -m pip install -q --disable-pip-version-check --no-deps $(ALONE_$*))
	touch $@

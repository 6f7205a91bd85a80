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
comma := ,
extras = $(if $(strip $1),[$(subst $() ,$(comma),$(strip $1))])

.PHONY: demo test test-slow lint report

demo: $(VENV)-demo/ready
	$(VENV)-demo/bin/devplace demo

test: $(VENV)-test/ready
	$(VENV)-test/bin/python -m pytest -q -n 2 $(or $(TESTS),-m "not slow")

test-slow: $(VENV)-dev/ready
	$(VENV)-dev/bin/python -m pytest -q -n 2 -m slow

lint: $(VENV)-dev/ready
	$(VENV)-dev/bin/ruff check .
	$(VENV)-dev/bin/ruff format --check .
	$(VENV)-dev/bin/mypy

report: $(VENV)-dev/ready
	$(VENV)-dev/bin/python benchmarks/report.py $(REPORT)

$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --disable-pip-version-check \
		-e ".$(call extras,$(EXTRAS_$*) $(GPU))" "$(JAX)"
	touch $@

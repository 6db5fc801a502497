# The PyTorch binding. It is not part of `all`, which needs no Python.
.PHONY: python python-package

PYTHON_ENV := PATH="$(VENV)/bin:$$PATH" OPDOCK_PROFILE=$(PROFILE) CFLAGS="$(WARNINGS)" CXXFLAGS="$(WARNINGS)"
PYTHON_PACKAGE := $(abspath $(OUT))/python

# For development: builds in place and incrementally. Use it with PYTHONPATH=python.
python: all $(VENV)/.ready
	cd python && $(PYTHON_ENV) $(PYTHON) setup.py --quiet build_ext --inplace

# What a user's install does, into a folder of our own.
python-package: all $(VENV)/.ready
	rm -rf $(PYTHON_PACKAGE) python/build/$(PROFILE)/lib.*
	$(PYTHON_ENV) $(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --target $(PYTHON_PACKAGE) ./python

test-python: python-package
test-python: export PYTHONPATH := $(PYTHON_PACKAGE)

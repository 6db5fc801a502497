# Random programs on the PyTorch device, with failures injected.
.PHONY: test-soak-quick test-soak

test-python: test-soak-quick
test-soak-quick test-soak: export PYTHONPATH = $(PYTHON_PACKAGE)
test-soak-quick test-soak: export GLIBC_TUNABLES = glibc.malloc.tcache_count=0
test-soak-quick: python-package
	$(PYTEST) tests/pytorch/soak

SOAK_SECONDS ?= 120
SOAK_SEED ?= 0
SOAK = OPDOCK_BUILD=$(abspath $(OUT)) $(PYTHON) tests/pytorch/soak/soak.py --seconds=$(SOAK_SECONDS) --seed=$(SOAK_SEED)

# Not part of `make test`. OpenCL gets fewer dtypes, or it would spend its time compiling.
test-soak: python-package
	$(SOAK) sim
	OPDOCK_MEMORY_CACHE=off $(SOAK) sim
	$(SOAK) sim-without-primitives
	$(SOAK) fixed
	$(SOAK) bare
	$(SOAK) opencl --dtypes=float32,int64,bool

# `make check` and `make test`. docs/contributing.md says which tests belong to which.
.PHONY: test-rust test-python test-operators test-privileged

# Without OPDOCK_BUILD, each test program runs `make` itself.
CARGO_TEST_IN_DEBUG := OPDOCK_BUILD=$(abspath $(OUT)) cargo test --locked --no-fail-fast
CARGO_TEST := $(CARGO_TEST_IN_DEBUG) $(filter --release,$(CARGO_FLAGS))
PYTEST := OPDOCK_BUILD=$(abspath $(OUT)) $(PYTHON) -m pytest

# A test that needs a privilege has one of these words in its name: `two_hosts` for namespaces, `as_root` for root.
PRIVILEGED := two_hosts as_root
# Those that this user lacks.
LEFT_OUT ?= $(shell [ $$(id -u) = 0 ] || echo as_root) \
	$(shell unshare --map-root-user --net true 2>/dev/null || unshare --net true 2>/dev/null || echo two_hosts)

# The test programs compile much faster in debug. The library and the tool that they run are still those of $(OUT).
check: all
	$(CARGO_TEST_IN_DEBUG)
	@echo "make check passed. It leaves to make test: the tests marked ignored above, Valgrind, and the Python tests."

# Most tests keep only one core busy. The two longest parts start first.
TEST_JOBS ?= 2
test: all deps python-package cuda-stand-in gpu-kit
	$(MAKE) SIDE_BY_SIDE=1 --jobs=$(TEST_JOBS) --output-sync=target --keep-going $(addprefix --old-file=,$^ rust opencl) \
		test-rust test-pytorch test-cuda test-opencl test-python
	@for word in $(LEFT_OUT); do \
		echo "make test left out the tests named *$$word*. As root, make test-privileged runs them."; \
	done

test-rust: all deps
	$(CARGO_TEST) -- --include-ignored $(addprefix --skip ,$(LEFT_OUT))

# The tests of the PyTorch binding are added in python.mk.
test-python: test-operators

# The CPU adapter picks its instruction set once in a process, so each lesser one takes a run of its own.
LESSER_INSTRUCTION_SETS = portable $(shell grep --quiet avx512vl /proc/cpuinfo && echo avx2)

test-operators: all $(VENV)/.ready
	$(PYTEST) tests --ignore tests/pytorch --ignore tests/cuda/cases
	for name in $(LESSER_INSTRUCTION_SETS); do \
		OPDOCK_CPU_ISA=$$name $(PYTEST) tests/operators -m each_instruction_set || exit; \
	done

# Every case of batch norm, embeddings, scan and sort on OpenCL too, where `make test` runs a few.
.PHONY: test-table-composites
test-table-composites: all $(VENV)/.ready
	OPDOCK_TEST_SLOW_KINDS=opencl $(PYTEST) -k opencl \
		$(addprefix tests/operators/test_,batch_norm.py batch_norm_composites.py fused_batch_norm.py embedding.py order.py)

test-privileged: all deps python-package
	$(CARGO_TEST) --tests -- --include-ignored $(PRIVILEGED)
	PYTHONPATH=$(PYTHON_PACKAGE) $(PYTEST) tests/pytorch --ignore tests/pytorch/device -k two_hosts

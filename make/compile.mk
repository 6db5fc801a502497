# torch.compile on the device. Each adapter needs a process of its own.
.PHONY: test-compile-quick test-compile bench-compile

COMPILE_TESTS = $(PYTEST) tests/pytorch/device/compile

test-python: test-compile-quick
test-compile-quick test-compile bench-compile: export PYTHONPATH = $(PYTHON_PACKAGE)
test-compile-quick: python-package
	$(COMPILE_TESTS) -k 'not test_a_model and not triton'
	$(COMPILE_TESTS) --adapter=sim-without-primitives -k 'manuals_recipe or batch_norm'
	$(COMPILE_TESTS) --adapter=opencl -k 'forward_and_backward or triton'

# Not part of `make test`: whole models and more random graphs, on each kind of adapter.
test-compile: python-package
	OPDOCK_TEST_GRAPHS=60 $(COMPILE_TESTS)
	OPDOCK_TEST_GRAPHS=60 $(COMPILE_TESTS) --adapter=fixed
	OPDOCK_TEST_GRAPHS=12 $(COMPILE_TESTS) --adapter=opencl
	$(COMPILE_TESTS) --adapter=sim-without-primitives

# FILTER=Llama runs one model.
bench: bench-compile
bench-compile: python-package
	@$(PYTHON) benches/torch_device/compiled.py '$(FILTER)'

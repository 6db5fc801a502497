.PHONY: bench-scaling
bench: bench-scaling

# The second table needs an OpenCL driver. FILTER is a regular expression for its rows, such as 'sort|scan'.
bench-scaling: export OPDOCK_BUILD := $(abspath $(OUT))
bench-scaling: export PYTHONPATH := tests/operators:tests/pytorch
bench-scaling: rust opencl $(VENV)/.ready
	@$(OUT)/opdock run -n 2 -- $(PYTHON) benches/scaling/on_two_ranks.py
	@$(PYTHON) benches/scaling/on_device.py opencl '$(FILTER)'

# The OpenCL adapter beside tinygrad and CLBlast. It needs a driver, OpenCL's headers and CLBlast's library.
.PHONY: bench-opencl
bench: bench-opencl

$(OUT)/bench-opencl-launch: benches/opencl/launch.cpp $(HEADERS)
	@mkdir -p $(OUT)
	$(CXX) -std=c++17 -pedantic $(WARNINGS) -O2 -Iinclude $< -pthread -ldl -lOpenCL -o $@

# FILTER is a regular expression for the names of cases, such as 'matmul.*NT|reduce'.
bench-opencl: opencl $(OUT)/bench-opencl-launch $(VENV)/.ready
	@OPDOCK_BUILD=$(abspath $(OUT)) PYTHONPATH=tests/operators $(PYTHON) benches/opencl/kernels.py '$(FILTER)'

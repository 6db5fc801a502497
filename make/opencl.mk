# The OpenCL adapter, which cargo builds, and the drivers that test it.
.PHONY: opencl

all: opencl
opencl: rust
	@mkdir -p $(ADAPTERS)/on-demand
	@ln -sf ../../libopdock_opencl.so $(ADAPTERS)/on-demand/libopdock_opencl.so

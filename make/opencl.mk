# The OpenCL adapter, which cargo builds, and the drivers that test it.
.PHONY: opencl test-opencl test-opencl-full test-opencl-intel test-opencl-oclgrind test-primitives-opencl test-demo

all: opencl
opencl: rust
	@mkdir -p $(ADAPTERS)/on-demand
	@ln -sf ../../libopdock_opencl.so $(ADAPTERS)/on-demand/libopdock_opencl.so

# The loader alone in a folder, so that none of conda's other libraries gets on the path.
POCL := $(DEPS)/pocl/loader/libOpenCL.so.1
$(POCL): | $(DEPS)/pocl/.ready
	@mkdir -p $(@D)
	ln -sf ../lib/$(@F) $@

deps test-operators test-table-composites test-install test-from-git python-package: $(POCL)

# Every test uses this PoCL, whatever drivers the machine has, and keeps compiled programs out of the user's caches.
test-%: export LD_LIBRARY_PATH := $(dir $(POCL))$(addprefix :,$(LD_LIBRARY_PATH))
test-%: export OCL_ICD_VENDORS := $(DEPS)/pocl/etc/OpenCL/vendors
test-%: export POCL_WORK_GROUP_SPECIALIZATION := 0
test-%: export POCL_CACHE_DIR := $(abspath $(OUT))/pocl-cache
test-%: export OPDOCK_OPENCL_CACHE := $(abspath $(OUT))/opencl-cache

$(OUT)/opencl-client: tests/opencl/client.cpp tests/support/assertions.h $(HEADERS)
	@mkdir -p $(OUT)
	$(CXX) -std=c++17 $(WARNINGS) -Iinclude $< -pthread -ldl -o $@

GPU_LAYER := $(OUT)/opencl-gpu-layer.so
$(GPU_LAYER): tests/opencl/gpu_layer.c | $(POCL)
	@mkdir -p $(OUT)
	$(CC) -std=gnu11 $(WARNINGS) -idirafter $(DEPS)/pocl/include -shared -fPIC -pthread $< -o $@

# It has no transport, so its collectives go through the host.
CHECK_OPENCL := $(OUT)/opdock check opencl \
	--require-native '*,-all_*,-reduce*,-broadcast*,-send_receive*,-barrier*,-training*'
PRIMITIVES_ON_OPENCL = OPDOCK_TEST_KINDS=opencl $(PYTEST) tests/operators/test_primitives_*.py
# $(call in_both_styles,COMMAND)
in_both_styles = OPDOCK_OPENCL_STYLE=cpu $(1) && OPDOCK_OPENCL_STYLE=gpu $(1)
# Patterns for --case, from a file that has one on each line.
cases_in = '$(shell grep --invert-match '^\#' tests/opencl/$(1).txt | paste --serial --delimiters=,)'

test-opencl: opencl $(POCL) $(OUT)/opencl-client $(GPU_LAYER)
	$(PYTEST) tests/opencl
	OPDOCK_OPENCL_STYLE=gpu $(PYTEST) tests/opencl/test_opencl_kernels.py
	OPDOCK_OPENCL_STYLE=gpu $(PRIMITIVES_ON_OPENCL) -k 'every_transpose or any_strides or test_gather or gives_the_bits'
	$(CHECK_OPENCL) --case $(call cases_in,sample)

test-primitives-opencl: opencl $(POCL)
	$(call in_both_styles,$(PRIMITIVES_ON_OPENCL))

test-opencl-full: opencl $(POCL) $(GPU_LAYER)
	$(call in_both_styles,$(CHECK_OPENCL) --timeout 600)
	OPENCL_LAYERS=$(abspath $(GPU_LAYER)) OPDOCK_OPENCL_STYLE=gpu CL_KERNEL_WORK_GROUP_SIZE=64 \
		CL_DEVICE_LOCAL_MEM_SIZE=4096 CL_DEVICE_MAX_COMPUTE_UNITS=32 \
		$(CHECK_OPENCL) --timeout 600 --case $(call cases_in,sample),matmul,scatter

test-opencl-intel: opencl $(POCL) $(DEPS)/intel-opencl/.ready
	export OCL_ICD_VENDORS=$(DEPS)/intel-opencl/etc/OpenCL/vendors; $(call in_both_styles,$(CHECK_OPENCL) --timeout 600)

test-opencl-oclgrind: opencl $(POCL)
	$(call in_both_styles,tests/opencl/under_oclgrind $(CHECK_OPENCL) --timeout 600 --case $(call cases_in,oclgrind))

# The demo, where it cannot leave OpenCL out.
test-demo: $(POCL) demo
	$(OUT)/opdock info opencl >/dev/null

# The CUDA adapter, which cargo builds, and the stand-in driver that tests it without a GPU.
.PHONY: cuda ptx cuda-stand-in test-cuda gpu-kit bench-cuda

all: cuda
cuda: rust
	@ln -sf ../libopdock_cuda.so $(ADAPTERS)/libopdock_cuda.so

ptx: $(VENV)/.ready
	$(PYTHON) adapters/cuda/build_ptx.py

STAND_IN := $(OUT)/cuda-stand-in
STAND_IN_SOURCES := tests/cuda/stand_in
STAND_IN_FLAGS := -std=c++17 -g1 -fPIC $(WARNINGS)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
NVIDIA_HEADERS := $(addprefix -isystem $(STAND_IN)/nvidia/,cu13/include nccl/include)
CUDA_KERNELS := $(wildcard adapters/cuda/kernels/*.cu)

# NVIDIA's own headers, from its wheels.
$(STAND_IN)/nvidia: | $(VENV)/.ready
	@mkdir -p $(@D)
	ln -sfn "$$($(PYTHON) -c 'import nvidia; print(nvidia.__path__[0])')" $@

$(STAND_IN)/%.cu.o: adapters/cuda/kernels/%.cu $(wildcard adapters/cuda/kernels/*.cuh) \
		$(STAND_IN_SOURCES)/device.h $(STAND_IN_SOURCES)/fibers.h | $(STAND_IN)/nvidia
	$(CXX) $(STAND_IN_FLAGS) -Og $(SANITIZERS) -Wno-unknown-pragmas -fno-strict-aliasing -fvisibility=hidden \
		-include $(STAND_IN_SOURCES)/device.h -x c++ -c $< -o $@

$(STAND_IN)/fibers.o: $(STAND_IN_SOURCES)/fibers.cpp $(STAND_IN_SOURCES)/fibers.h | $(STAND_IN)/nvidia
	$(CXX) $(STAND_IN_FLAGS) -O2 -fcf-protection=none -fvisibility=hidden -c $< -o $@

$(STAND_IN)/%.o: $(STAND_IN_SOURCES)/%.cpp $(addprefix $(STAND_IN_SOURCES)/,driver.h fibers.h) | $(STAND_IN)/nvidia
	$(CXX) $(STAND_IN_FLAGS) $(NVIDIA_HEADERS) -c $< -o $@

# The adapter tries this name first. PyTorch asks only for libcuda.so.1, so it goes on seeing no GPU.
$(STAND_IN)/libcuda.so: $(addprefix $(STAND_IN)/,devices.o fibers.o memory.o streams.o $(notdir $(CUDA_KERNELS:=.o)))
	$(CXX) -shared $(SANITIZERS) -Wl,-z,nodelete,-z,defs,-soname,$(@F) $^ -o $@ -pthread

$(STAND_IN)/libnvidia-ml.so.1: $(STAND_IN_SOURCES)/nvml.c | $(STAND_IN)/nvidia
	$(CC) -shared -fPIC $(WARNINGS) $< -o $@

# In a folder of its own, because PyTorch needs the real one.
$(STAND_IN)/nccl/libnccl.so.2: $(STAND_IN)/nccl.o $(STAND_IN)/libcuda.so
	@mkdir -p $(@D)
	$(CXX) -shared -Wl,-z,defs,-soname,$(@F) $^ -o $@

cuda-stand-in: $(addprefix $(STAND_IN)/,libcuda.so libnvidia-ml.so.1 nccl/libnccl.so.2)
# The tool's tests check the adapter on it.
test-rust: cuda-stand-in

# Compiled as one file, since each would spend its time on the same headers.
$(OUT)/cuda-harness: $(wildcard tests/cuda/harness/*) tests/support/assertions.h $(HEADERS) | $(STAND_IN)/nvidia
	$(CXX) -std=c++17 $(WARNINGS) -Iinclude $(NVIDIA_HEADERS) $(addprefix -include ,$(filter %.cpp,$^)) \
		-x c++ /dev/null -o $@ -pthread -ldl

# A sanitizer ends the process, and its report would be lost if pytest captured the descriptors.
test-cuda: cuda-stand-in gpu-kit
	OPDOCK_BUILD=$(abspath $(OUT)) $(STAND_IN_SOURCES)/run $(PYTHON) -m pytest --capture=sys tests/cuda/cases

# All that tests/cuda/on_gpu needs, for a machine with a GPU and no toolchain. Unpack it and run that script.
gpu-kit: $(OUT)/gpu-kit.tar
$(OUT)/gpu-kit.tar: all python-package $(OUT)/cuda-harness
	ln -sfn $(dir $(POCL)) $(OUT)/opencl-loader
	tar --create --dereference --file $@ --exclude __pycache__ --transform 's,^$(OUT)/,target/release/,' \
		$(addprefix $(OUT)/,libopdock.so opdock cuda-harness python opencl-loader) \
		$(ADAPTERS)/libopdock_cuda.so $(ADAPTERS)/on-demand pytest.ini $(HEADERS) benches/cuda benches/torch_device \
		$(addprefix tests/,cuda/on_gpu cuda/cases opencl operators pytorch)

# Not part of `make bench`, because it needs a GPU.
bench-cuda: python-package
	OPDOCK_BUILD=$(abspath $(OUT)) $(PYTHON) benches/cuda/batch_norm.py $(FILTER)
	OPDOCK_BUILD=$(abspath $(OUT)) $(PYTHON) benches/cuda/embedding.py $(FILTER)
	OPDOCK_BUILD=$(abspath $(OUT)) PYTHONPATH=$(PYTHON_PACKAGE) $(PYTHON) benches/cuda/speed_table.py '$(FILTER)'

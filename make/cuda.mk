# The CUDA adapter, which cargo builds, and the stand-in driver that tests it without a GPU.
.PHONY: cuda ptx cuda-stand-in lint-cuda

all: cuda
cuda: rust
	@ln -sf ../libopdock_cuda.so $(ADAPTERS)/libopdock_cuda.so

ptx: $(VENV)/.ready
	$(PYTHON) adapters/cuda/build_ptx.py

STAND_IN := $(OUT)/cuda-stand-in
STAND_IN_SOURCES := tests/cuda/stand_in
STAND_IN_FLAGS := -std=c++17 -g1 -fPIC $(WARNINGS)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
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

$(STAND_IN)/%.o: $(STAND_IN_SOURCES)/%.cpp $(STAND_IN_SOURCES)/driver.h $(STAND_IN_SOURCES)/fibers.h | $(STAND_IN)/nvidia
	$(CXX) $(STAND_IN_FLAGS) -isystem $(STAND_IN)/nvidia/cu13/include -c $< -o $@

# The adapter tries this name first. PyTorch asks only for libcuda.so.1, so it goes on seeing no GPU.
$(STAND_IN)/libcuda.so: $(addprefix $(STAND_IN)/,devices.o fibers.o memory.o streams.o $(notdir $(CUDA_KERNELS:=.o)))
	$(CXX) -shared $(SANITIZERS) -Wl,-z,nodelete,-z,defs,-soname,$(@F) $^ -o $@ -pthread

$(STAND_IN)/libnvidia-ml.so.1: $(STAND_IN_SOURCES)/nvml.c | $(STAND_IN)/nvidia
	$(CC) -shared -fPIC $(WARNINGS) $< -o $@

cuda-stand-in: $(STAND_IN)/libcuda.so $(STAND_IN)/libnvidia-ml.so.1
test-rust test-python: cuda-stand-in

lint: lint-cuda
lint-cuda: $(VENV)/.ready
	$(PYTHON) -m mypy --strict adapters/cuda/build_ptx.py

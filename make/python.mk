# The PyTorch binding. It is not part of `all`, which needs no Python.
.PHONY: python python-package test-pytorch test-torch-device test-torch-operators test-models test-models-quick
.PHONY: bench-pytorch bench-torch-device

PYTHON_ENV := PATH="$(VENV)/bin:$$PATH" OPDOCK_PROFILE=$(PROFILE) CFLAGS="$(WARNINGS)" CXXFLAGS="$(WARNINGS)"
PYTHON_PACKAGE := $(abspath $(OUT))/python

# For development: builds in place and incrementally. Use it with PYTHONPATH=python.
python: all $(VENV)/.ready
	cd python && $(PYTHON_ENV) $(PYTHON) setup.py --quiet egg_info build_ext --inplace

# Builds the wheel that users would, and installs it into a folder of our own.
python-package: all $(VENV)/.ready
	rm -rf $(PYTHON_PACKAGE) $(OUT)/wheel python/build/$(PROFILE)/*/lib.*
	$(PYTHON_ENV) $(PYTHON) -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir $(OUT)/wheel ./python
	$(PYTHON) -m pip install --quiet --no-deps --target $(PYTHON_PACKAGE) $(OUT)/wheel/*.whl

test-python: test-pytorch test-torch-device test-models-quick
test-pytorch test-torch-device test-torch-operators test-models test-models-quick: export PYTHONPATH := $(PYTHON_PACKAGE)
test-pytorch: python-package
	$(PYTEST) tests/pytorch $(if $(filter two_hosts,$(LEFT_OUT)),-k 'not two_hosts')

# A process has one torch device for good, so each of these needs its own.
test-torch-device: python-package
	$(PYTEST) tests/pytorch/device
	$(PYTEST) tests/pytorch/device --adapter=bare
	$(PYTEST) tests/pytorch/device --adapter=sim-without-primitives -m 'sim_only and without_primitives'
	$(PYTEST) tests/pytorch/device/takeover
	$(PYTEST) tests/pytorch/runtime -m 'not zoo'
	$(PYTEST) tests/pytorch/runtime -m 'not zoo' -k 'not turned_off' --adapter=sim-reduced

# Not part of `make test`: it prints each model's allocations, and what it reserves.
.PHONY: test-torch-memory
test-torch-memory: export PYTHONPATH := $(PYTHON_PACKAGE)
test-torch-memory: python-package
	$(PYTEST) tests/pytorch/runtime -rP --adapter=sim
	$(PYTEST) tests/pytorch/runtime -rP --adapter=sim-reduced
	$(PYTEST) tests/pytorch/runtime -rP --adapter=opencl

FIXED_ADAPTER := $(abspath $(OUT))/libopdock_fixed.so

# PoCL is slow to compile, so OpenCL gets the fewest.
test-models-quick: python-package
	$(PYTEST) tests/pytorch/models -m quick --adapter=sim
	$(PYTEST) tests/pytorch/models -m quick -k 'test_training or test_autocast' --adapter=$(FIXED_ADAPTER)
	$(PYTEST) tests/pytorch/models/test_architectures.py -k 'test_training and resnet' --adapter=opencl

# Not part of `make test`: every model, and on OpenCL the pretrained ones, which it downloads.
test-models: python-package
	$(PYTEST) tests/pytorch/models -m 'not large' --adapter=sim
	$(PYTEST) tests/pytorch/models -m 'not large' --adapter=$(FIXED_ADAPTER)
	$(PYTEST) tests/pytorch/models --adapter=opencl

# Not part of `make test`: every sample of every torch operator, and altered calls of a kernel for each.
test-torch-operators: python-package
	$(PYTHON) tests/pytorch/device/op_samples.py sim --checks=all --fallbacks
	OPDOCK_BUILD=$(abspath $(OUT)) $(PYTHON) tests/pytorch/device/takeover/altered_calls.py

# Not part of `make test`: fine-tunes distilgpt2, which it downloads, on two ranks.
.PHONY: test-huggingface
test-huggingface: python-package
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	PYTHONPATH=$(PYTHON_PACKAGE) OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone \
		--local-addr=127.0.0.1 --nproc-per-node=2 tests/pytorch/ranks/huggingface_run.py \
		--device=opencl --model=distilbert/distilgpt2 --folder="$$folder"

# FILTER=all_reduce runs one table.
bench: bench-pytorch
ON_TWO_RANKS = PYTHONPATH=$(PYTHON_PACKAGE):benches/batch_norm:tests/operators OPDOCK_BUILD=$(abspath $(OUT)) \
	OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2
bench-pytorch: python-package
	@$(ON_TWO_RANKS) benches/pytorch/all_reduce.py '$(FILTER)'
	@$(ON_TWO_RANKS) benches/pytorch/sync_batch_norm.py '$(FILTER)' $(if $(LAYERS),--layers $(LAYERS))

# It needs an OpenCL driver. FILTER is a regular expression for tables or cases, such as 'tiny|GPT'.
bench: bench-torch-device
bench-torch-device: python-package
	@PYTHONPATH=$(PYTHON_PACKAGE) $(PYTHON) benches/torch_device/eager.py '$(FILTER)'

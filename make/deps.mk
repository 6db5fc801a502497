# What the tests and benchmarks compare against, fetched into an ignored folder. The library needs none of it.
export DEPS ?= $(CURDIR)/.deps
# TORCH_RELEASE=2.16 takes that torch in place of the pinned one, in a virtual environment of its own.
VENV := $(DEPS)/venv$(addprefix -torch-,$(TORCH_RELEASE))
PYTHON := $(VENV)/bin/python

# Keyed by content, so that a fresh checkout does not count as a change.
REQUIREMENTS_STAMP := $(VENV)/.requirements-$(firstword $(shell cat tests/requirements.txt tests/overrides.txt | cksum))

$(REQUIREMENTS_STAMP):
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet uv
	sed '$(if $(TORCH_RELEASE),s/^torch==.*/torch==$(TORCH_RELEASE).*/)' tests/requirements.txt >$(VENV)/requirements.txt
	$(PYTHON) -m uv pip install --quiet --compile-bytecode --python $(PYTHON) \
		-r $(VENV)/requirements.txt --overrides tests/overrides.txt
	touch $@

$(VENV)/.ready: $(REQUIREMENTS_STAMP)
	touch $@

CONDA_onednn := onednn=3
CONDA_openmpi := openmpi=5
CONDA_mpich := mpich=5
CONDA_buildtools := cmake pkg-config
CONDA_pocl := pocl=7 ocl-icd
CONDA_intel-opencl := intel-opencl-rt
# Valgrind needs the symbols of the dynamic linker, which distributions strip. The sysroot's glibc has them.
CONDA_valgrind := valgrind=3 sysroot_linux-64=2.39

# All that `make test` needs.
.PHONY: deps
deps: test-tools $(foreach name,venv openmpi mpich buildtools valgrind,$(DEPS)/$(name)/.ready)

FROM_CONDA := onednn openmpi mpich buildtools valgrind pocl intel-opencl
$(foreach name,$(FROM_CONDA),$(DEPS)/$(name)/.ready): $(DEPS)/%/.ready: | $(VENV)/.ready
	$(PYTHON) make/conda_install.py $(DEPS)/$* $(CONDA_$*)
	touch $@

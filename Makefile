# The front door. Each part of the project adds its own steps to these targets, in make/*.mk.
.PHONY: all demo check test lint bench headers clean rust build-tools test-tools lint-rust lint-python
.DELETE_ON_ERROR:
# Only `make test` runs targets side by side, once all is built. The makes that its tests start are ordinary ones.
ifdef SIDE_BY_SIDE
unexport SIDE_BY_SIDE MAKEFLAGS MFLAGS
else
.NOTPARALLEL:
endif

# `make PROFILE=debug` builds faster and runs slower.
PROFILE ?= release
ifeq ($(filter release debug,$(PROFILE)),)
$(error PROFILE is "$(PROFILE)", and must be release or debug)
endif
CARGO_FLAGS := --locked $(if $(filter release,$(PROFILE)),--release)

# Everything is built in cargo's own folder. Inside the checkout its name is kept relative, since make cannot take a
# path that has a space.
ask_cargo = cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
TARGET_DIR := $(or $(CARGO_TARGET_DIR),$(shell $(ask_cargo)),target)
OUT := $(shell realpath --canonicalize-missing --relative-base=. "$(TARGET_DIR)")/$(PROFILE)
ifneq ($(words $(OUT)),1)
$(error make cannot build in "$(OUT)"; set CARGO_TARGET_DIR to a path with no space)
endif
# The library loads every adapter in this folder.
ADAPTERS := $(OUT)/opdock-adapters

WARNINGS := -Wall -Wextra -Werror
CFLAGS ?= -O2
CXXFLAGS ?= -O2
HEADERS := $(wildcard include/*.h include/*.hpp)

all: rust
test: test-tools

# The other files use the variables of these two.
FIRST_PARTS := make/deps.mk make/tests.mk
include $(FIRST_PARTS) $(filter-out $(FIRST_PARTS),$(sort $(wildcard make/*.mk)))

# These two run first, so that a missing tool is named before anything is built.
build-tools:
	@for tool in cargo $(firstword $(CC)) $(firstword $(CXX)); do \
		command -v $$tool >/dev/null || { echo "opdock needs $$tool" >&2; exit 1; }; \
	done

test-tools: build-tools
	@python3 -c 'import ensurepip' 2>/dev/null || { echo "make test needs Python 3 with its venv module" >&2; exit 1; }

rust: build-tools
	cargo build $(CARGO_FLAGS)
	@mkdir -p $(ADAPTERS)
	@ln -sf libopdock.so $(OUT)/libopdock.so.1

lint: lint-rust lint-python

lint-rust:
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings

lint-python: $(VENV)/.ready
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Other names for lint-python.
LINT_ALIASES := $(addprefix lint-,batch-norm collectives cuda dispatch embedding pytorch scaling)
.PHONY: $(LINT_ALIASES)
$(LINT_ALIASES): lint-python

headers:
	OPDOCK_UPDATE_HEADERS=1 cargo test --test repository headers

clean:
	cargo clean

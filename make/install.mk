# Nothing installed records PREFIX, so the tree can be moved.
.PHONY: install check-prefix already-built libraries test-install test-from-git
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
abi_version = $(shell sed -n 's/^.define OPDOCK_ABI_$(1) //p' include/opdock_adapter.h)
SONAME := libopdock.so.$(call abi_version,MAJOR)
LIBRARY_FILE := $(SONAME).$(call abi_version,MINOR)
FILL_IN := sed -e 's/@VERSION@/$(VERSION)/' -e 's/@SONAME@/$(SONAME)/'

# $(call install_template,NAME,FOLDER)
install_template = $(FILL_IN) packaging/$(1).in | install -D -m 644 /dev/stdin "$$TREE"/$(2)/$(1)

# A newer compiler's warnings should not stop a user.
demo install libraries: WARNINGS := $(filter-out -Werror,$(WARNINGS))

# What the Python package holds: the library and the adapters, without the tool and the examples.
libraries: CARGO_FLAGS += --lib
libraries: cuda opencl sim

# Through the environment, so that the shell takes any folder name as it is.
install: export TREE = $(DESTDIR)$(PREFIX)
check-prefix: export PREFIX := $(PREFIX)
check-prefix: export DESTDIR := $(DESTDIR)
check-prefix:
	@packaging/check_prefix

# For `sudo make install`, since root seldom has the user's cargo.
already-built:
	@for file in $(OUT)/opdock $(addprefix $(ADAPTERS)/,libopdock_cuda.so libopdock_sim.so on-demand); do \
		test -e $$file || { echo "$$file is not built, and cargo is not on the PATH: run make first" >&2; exit 1; }; \
	done
	@echo "cargo is not on the PATH, so this installs what make last built in $(OUT)"

install: check-prefix $(if $(shell command -v cargo),all,already-built)
	install -D -t "$$TREE"/bin $(OUT)/opdock
	install -D -t "$$TREE"/lib/opdock-adapters $(ADAPTERS)/*.so
	install -D -t "$$TREE"/lib/opdock-adapters/on-demand $(ADAPTERS)/on-demand/*.so
	install -D -m 644 -t "$$TREE"/include $(HEADERS)
	install -D -m 644 -t "$$TREE"/share/doc/opdock LICENSE SECURITY.md README.md
	install -D -m 644 -t "$$TREE"/share/doc/opdock/docs $(wildcard docs/*.*)
	install $(OUT)/libopdock.so "$$TREE"/lib/$(LIBRARY_FILE)
	ln -sf $(LIBRARY_FILE) "$$TREE"/lib/$(SONAME)
	ln -sf $(SONAME) "$$TREE"/lib/libopdock.so
	$(call install_template,opdock.pc,lib/pkgconfig)
	$(call install_template,opdockConfig.cmake,lib/cmake/opdock)
	$(call install_template,opdockConfigVersion.cmake,lib/cmake/opdock)

# These build everything again from the last commit, so they are not part of `test`. WAYS=sdist tries one way.
test-install: WAYS ?= readme prefix wheel sdist git
test-from-git: WAYS = git
test-install test-from-git: $(VENV)/.ready $(DEPS)/buildtools/.ready
	PATH="$(VENV)/bin:$$PATH" PKG_CONFIG=$(DEPS)/buildtools/bin/pkg-config tests/install/as_a_user $(WAYS)

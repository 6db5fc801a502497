# Nothing installed records PREFIX, so the tree can be moved.
.PHONY: install test-from-git
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
abi_version = $(shell sed -n 's/^.define OPDOCK_ABI_$(1) //p' include/opdock_adapter.h)
SONAME := libopdock.so.$(call abi_version,MAJOR)
LIBRARY_FILE := $(SONAME).$(call abi_version,MINOR)
FILL_IN := sed -e 's/@VERSION@/$(VERSION)/' -e 's/@SONAME@/$(SONAME)/'

# Through the environment, so that the shell takes any folder name as it is.
install: export TREE = $(DESTDIR)$(PREFIX)
install: all
	install -d "$$TREE"/lib/pkgconfig "$$TREE"/lib/cmake/opdock
	install -D -t "$$TREE"/bin $(OUT)/opdock
	install -D -t "$$TREE"/lib/opdock-adapters $(ADAPTERS)/*.so
	install -D -t "$$TREE"/lib/opdock-adapters/on-demand $(ADAPTERS)/on-demand/*.so
	install -D -m 644 -t "$$TREE"/include $(HEADERS)
	install -D -m 644 -t "$$TREE"/share/doc/opdock LICENSE SECURITY.md README.md
	install -D -m 644 -t "$$TREE"/share/doc/opdock/docs $(wildcard docs/*.*)
	install $(OUT)/libopdock.so "$$TREE"/lib/$(LIBRARY_FILE)
	ln -sf $(LIBRARY_FILE) "$$TREE"/lib/$(SONAME)
	ln -sf $(SONAME) "$$TREE"/lib/libopdock.so
	$(FILL_IN) packaging/opdock.pc.in > "$$TREE"/lib/pkgconfig/opdock.pc
	$(FILL_IN) packaging/opdockConfig.cmake.in > "$$TREE"/lib/cmake/opdock/opdockConfig.cmake
	$(FILL_IN) packaging/opdockConfigVersion.cmake.in > "$$TREE"/lib/cmake/opdock/opdockConfigVersion.cmake

# Builds everything again from the last commit, so it is not part of `test`.
test-from-git: all $(VENV)/.ready
	PATH="$(VENV)/bin:$$PATH" tests/install/from_git $(abspath $(OUT))

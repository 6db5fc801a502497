# Runs the AVX-512 code in an emulator, for machines without it. It takes minutes, so `make test` leaves it out.
.PHONY: test-avx512

EMULATOR_PACKAGES := bochs bochs-term bochsbios vgabios busybox-static cpio genisoimage isolinux syslinux-common
GUEST_KERNEL := $(DEPS)/linux/vmlinuz

$(GUEST_KERNEL):
	mkdir -p $(@D)
	cd $(@D) && apt-get download $$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $$2 }')
	dpkg-deb --fsys-tarfile $(@D)/*.deb | tar --extract --to-stdout --wildcards './boot/vmlinuz-*' >$@
	rm $(@D)/*.deb

test-avx512: rust $(GUEST_KERNEL)
	@dpkg --status $(EMULATOR_PACKAGES) >/dev/null || { echo "$@ needs Debian's $(EMULATOR_PACKAGES)" >&2; exit 1; }
	cp "$$(cargo test $(CARGO_FLAGS) --package opdock_cpu --lib --no-run --message-format json \
		| grep -oP '"executable":"\K[^"]+')" $(OUT)/unit-tests
	tests/avx512/emulate $(GUEST_KERNEL) tests/avx512/checks $(OUT)/opdock $(OUT)/unit-tests

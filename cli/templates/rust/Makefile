OPDOCK ?= opdock

.PHONY: libopdock_acme.so check bench clean
libopdock_acme.so:
	cargo build --release --target-dir target
	install target/release/$@ $@

check bench: libopdock_acme.so
	$(OPDOCK) $@ ./$<

clean:
	rm -rf target libopdock_acme.so

CFLAGS ?= -O2 -g
OPDOCK ?= opdock

# Callbacks have fixed signatures, so most leave some parameters unused.
WARNINGS := -Wall -Wextra -Wno-unused-parameter

libopdock_acme.so: $(wildcard *.c *.h include/*.h) Makefile
	$(CC) -std=c99 $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -Iinclude -shared -fPIC -fvisibility=hidden \
		$(filter %.c,$^) $(LDFLAGS) $(LDLIBS) -lm -o $@

.PHONY: check bench clean
check bench: libopdock_acme.so
	$(OPDOCK) $@ ./$<

clean:
	rm -f libopdock_acme.so

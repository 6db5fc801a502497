# The test adapter that has only a fixed library of operations. It is not installed, and loads only by its path.
.PHONY: fixed
all: fixed
fixed: $(OUT)/libopdock_fixed.so

$(OUT)/libopdock_fixed.so: tests/fixed/adapter.c tests/support/handles.c $(wildcard adapters/reference/*.[ch]) \
		include/opdock_adapter.h
	@mkdir -p $(@D)
	$(CC) -std=c99 -pedantic $(WARNINGS) $(CFLAGS) -Iinclude -shared -fPIC -fvisibility=hidden \
		$< $(filter adapters/%.c,$^) -lm -o $@

# Prints the worst error of each rewritten function, over millions of arguments.
.PHONY: test-rewrites
test-rewrites: all
	REWRITE_SAMPLES=300000 $(CARGO_TEST) --test library rewritten_functions -- --nocapture

.PHONY: sim
all: sim
sim: $(OUT)/libopdock_sim.so

$(OUT)/libopdock_sim.so: $(wildcard adapters/sim/*.[ch] adapters/reference/*.[ch]) include/opdock_adapter.h
	@mkdir -p $(ADAPTERS)
	$(CC) -std=c99 -pedantic $(WARNINGS) $(CFLAGS) -Iinclude -shared -fPIC -fvisibility=hidden -pthread \
		$(filter %.c,$^) -lm -o $@
	@ln -sf ../$(@F) $(ADAPTERS)

# The mpi adapter is built where MPI's compiler wrapper is found. `make MPICC=/path/to/mpicc` chooses another MPI.
MPICC ?= mpicc

ifneq ($(shell command -v $(MPICC)),)
all libraries: $(OUT)/libopdock_mpi.so
endif

$(OUT)/libopdock_mpi.so: $(wildcard adapters/mpi/*.[ch]) include/opdock_adapter.h
	@mkdir -p $(ADAPTERS)
	$(MPICC) -std=c99 -pedantic $(WARNINGS) $(CFLAGS) -Iinclude -shared -fPIC -fvisibility=hidden -pthread \
		$(filter %.c,$^) $(LDFLAGS) -o $@
	@ln -sf ../$(@F) $(ADAPTERS)

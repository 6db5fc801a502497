# The shared-memory transport's peers: Open MPI checks its results, and three MPIs and oneCCL are timed beside it.
.PHONY: bench-collectives

COLLECTIVES_BENCH := $(OUT)/bench-collectives
ONECCL := $(DEPS)/oneccl

# FILTER=broadcast runs one table.
bench: bench-collectives
bench-collectives: $(addprefix $(COLLECTIVES_BENCH)/,openmpi mpich intel-mpi oneccl limits)
	@python3 benches/collectives/compare.py --deps $(DEPS) --programs $(COLLECTIVES_BENCH) '$(FILTER)'

# It brings Intel MPI. The wheels of oneCCL 2021.17 and 2022.1 for the CPU need a libccl.so.2 that they do not have.
$(ONECCL)/.ready: | $(VENV)/.ready
	$(PYTHON) -m uv pip install --quiet --python $(PYTHON) --prefix $(ONECCL) \
		oneccl-cpu==2021.15.2 oneccl-cpu-devel==2021.15.2 impi-devel
	touch $@

MEASURE := benches/collectives/measure.c benches/collectives/peer.h $(HEADERS)
COLLECTIVES_CC = $(CC) -std=c99 -pedantic $(WARNINGS) $(CFLAGS) -Iinclude
COLLECTIVES_LIBS = -L$(OUT) -lopdock -Wl,-rpath,$(abspath $(OUT))
# The flags for the MPI in a folder.
with_mpi = -isystem $(1)/include -L$(1)/lib -lmpi -Wl,-rpath,$(1)/lib

$(COLLECTIVES_BENCH)/openmpi: $(DEPS)/openmpi/.ready
$(COLLECTIVES_BENCH)/mpich: $(DEPS)/mpich/.ready
$(COLLECTIVES_BENCH)/intel-mpi: $(ONECCL)/.ready
$(addprefix $(COLLECTIVES_BENCH)/,openmpi mpich intel-mpi): benches/collectives/mpi.c $(MEASURE) | rust
	@mkdir -p $(@D)
	$(COLLECTIVES_CC) $(filter %.c,$^) -o $@ $(COLLECTIVES_LIBS) $(call with_mpi,$(dir $(filter %.ready,$^)))

$(COLLECTIVES_BENCH)/oneccl: benches/collectives/oneccl.cpp $(MEASURE) $(ONECCL)/.ready | rust
	@mkdir -p $(@D)
	$(COLLECTIVES_CC) -isystem $(ONECCL)/include -c benches/collectives/measure.c -o $@.o
	$(CXX) -std=c++17 $(WARNINGS) $(CXXFLAGS) $< $@.o -o $@ $(COLLECTIVES_LIBS) -lccl $(call with_mpi,$(ONECCL))

# Its loops stand for the best that this processor can do.
$(COLLECTIVES_BENCH)/limits: benches/collectives/limits.c $(HEADERS) | rust
	@mkdir -p $(@D)
	$(COLLECTIVES_CC) -O3 -march=native $< -o $@ $(COLLECTIVES_LIBS)

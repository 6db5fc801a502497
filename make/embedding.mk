# Table-batched embeddings: the sharded example, and the benchmark beside FBGEMM.
.PHONY: bench-embedding
all: $(OUT)/sharded_embeddings
bench: bench-embedding

$(OUT)/sharded_embeddings: examples/sharded_embeddings/main.cpp $(HEADERS)
	@mkdir -p $(OUT)
	$(CXX) -std=c++17 -pedantic $(WARNINGS) $(CXXFLAGS) -Iinclude $< -pthread -ldl -o $@

$(OUT)/bench_embedding_bare.so: benches/embedding/bare.c | rust
	$(CC) -std=c99 -pedantic $(WARNINGS) $(CFLAGS) -fopenmp -shared -fPIC $< -o $@

# FILTER is a regular expression for the names of cases, such as 'forward.*f16'. PAGES=torch or PAGES=opdock keeps to
# one allocator of tables.
bench-embedding: rust $(VENV)/.ready $(OUT)/bench_embedding_bare.so
	@OMP_PROC_BIND=true MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824 \
		OPDOCK_BUILD=$(abspath $(OUT)) PYTHONPATH=tests/operators \
		$(PYTHON) -m benches.embedding.bench '$(FILTER)' $(if $(PAGES),--pages $(PAGES))

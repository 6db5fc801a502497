.PHONY: bench-batch-norm

bench: bench-batch-norm

$(OUT)/bench_batch_norm.so: benches/batch_norm/onednn.cpp benches/batch_norm/loops.cpp $(DEPS)/onednn/.ready | rust
	$(CXX) -std=c++17 $(WARNINGS) $(CXXFLAGS) -fopenmp -shared -fPIC -isystem $(DEPS)/onednn/include \
		$(filter %.cpp,$^) -L$(DEPS)/onednn/lib -ldnnl -o $@

# oneDNN needs its own, newer libstdc++, which must be found before torch loads the system's.
BATCH_NORM_BENCH = env LD_LIBRARY_PATH=$(DEPS)/onednn/lib OPDOCK_BUILD=$(abspath $(OUT)) PYTHONPATH=tests/operators \
	$(PYTHON) benches/batch_norm/bench.py '$(FILTER)' $(if $(LAYERS),--layers $(LAYERS))

# LAYERS is how many shapes to draw from real models: 16 by default, and all of them if 0.
bench-batch-norm: rust $(VENV)/.ready $(OUT)/bench_batch_norm.so
	@$(BATCH_NORM_BENCH)
	@$(OUT)/opdock run -n 2 -- $(BATCH_NORM_BENCH)

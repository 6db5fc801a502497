all: $(OUT)/digits

$(OUT)/digits: $(wildcard examples/digits/*.[ch]pp) $(HEADERS)
	@mkdir -p $(OUT)
	$(CXX) -std=c++17 -pedantic $(WARNINGS) $(CXXFLAGS) -Iinclude $(filter %.cpp,$^) -pthread -ldl -o $@

demo: rust opencl $(OUT)/libopdock_sim.so $(OUT)/digits
	@devices="cpu sim"; \
	if reason=$$($(OUT)/opdock info opencl 2>&1); then devices="$$devices opencl"; \
	else echo "The demo leaves out OpenCL: $${reason##*adapter opencl: }"; fi; \
	set -x; OPDOCK_FORBID_FALLBACK='*' $(OUT)/opdock run -n 2 -- $(OUT)/digits $(OUT)/libopdock.so \
		$(OUT)/libopdock_sim.so examples/digits/digits.csv $$devices

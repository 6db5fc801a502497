all: $(OUT)/digits

$(OUT)/digits: $(wildcard examples/digits/*.[ch]pp) $(HEADERS)
	@mkdir -p $(OUT)
	$(CXX) -std=c++17 -pedantic $(WARNINGS) $(CXXFLAGS) -Iinclude $(filter %.cpp,$^) -pthread -ldl -o $@

demo: rust $(OUT)/libopdock_sim.so $(OUT)/digits
	$(OUT)/opdock run -n 2 -- $(OUT)/digits $(OUT)/libopdock.so $(OUT)/libopdock_sim.so examples/digits/digits.csv cpu sim

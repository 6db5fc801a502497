.PHONY: bench-scaling lint-scaling
bench: bench-scaling
lint: lint-scaling

bench-scaling: rust $(VENV)/.ready
	@OPDOCK_BUILD=$(abspath $(OUT)) PYTHONPATH=tests/python $(OUT)/opdock run -n 2 -- $(PYTHON) benches/scaling/bench.py

lint-scaling: $(VENV)/.ready
	MYPYPATH=tests/python $(PYTHON) -m mypy --disallow-untyped-defs --follow-imports=skip benches/scaling benches/chart.py

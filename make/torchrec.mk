# A DLRM step on opdock's tables and backend, beside FBGEMM and gloo.
.PHONY: bench-torchrec
bench: bench-torchrec

# FILTER is a regular expression for the names of cases, such as 'bags of 20.*SGD'.
bench-torchrec: python-package
	@PYTHONPATH=$(PYTHON_PACKAGE) OMP_NUM_THREADS=1 $(PYTHON) -m torch.distributed.run --standalone \
		--local-addr=127.0.0.1 --nproc-per-node=2 benches/torchrec/bench.py '$(FILTER)'

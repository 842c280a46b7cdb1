PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The last release of each supported minor line before the one in requirements-dev.txt.
RELEASES ?= 0.16.9 0.17.6 0.18.9 0.19.9

.PHONY: setup demo test lint test-releases benchmark

setup: $(READY)

# torch goes first, because DeepSpeed looks for it while it builds.
$(READY): setup.py requirements-dev.txt constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -r requirements-dev.txt -e .
	touch $@

demo: $(READY)
	$(BIN)/validate-config --strict examples/ds_configs
	$(BIN)/validate-config examples/broken_configs; test $$? -eq 1
	DS_ACCELERATOR=cpu OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore::FutureWarning \
		$(BIN)/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
		--local-addr 127.0.0.1 examples/demo.py

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-releases: $(READY)
	scripts/fetch_release.sh $(RELEASES)
	set -e; for release in $(RELEASES); do \
		echo "DeepSpeed $$release"; \
		PYTHONPATH=$(CURDIR)/.releases/$$release $(BIN)/pytest -m core; \
	done

benchmark: $(READY)
	$(BIN)/python benchmarks/lint_speed.py
	$(BIN)/python -m benchmarks.step_overhead
	$(BIN)/python -m benchmarks.guard_share
	$(BIN)/python benchmarks/monitor_log.py
	$(BIN)/python benchmarks/report_size.py

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SERVERS := .venv-servers
PEERS := paddlenlp paddleformers transformers

.PHONY: environments demo test test-all lint test-peers test-buckets benchmark samples lock clean

$(READY): pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements/dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q pp_adaptor tests tools
	touch $@

.venv-%/.ready: requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@

environments: $(READY) $(SERVERS)/.ready $(PEERS:%=.venv-%/.ready)

demo: $(READY)
	$(BIN)/pp-adapt peek sample_ckpts/gpt_pp4
	$(BIN)/pp-adapt adapt --src_path sample_ckpts/gpt_pp4 --dst_path build/demo --dst_pp 2 --overwrite
	$(BIN)/pp-adapt verify sample_ckpts/gpt_pp4 build/demo --paddle

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

test-all: test
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-peers: $(READY) $(SERVERS)/.ready $(PEERS:%=.venv-%/.ready)
	$(BIN)/python -m pytest tests/peers --override-ini addopts= --numprocesses 2 --dist worksteal

$(SERVERS)/.ready:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(SERVERS) --channel conda-forge minio-server rclone
	touch $@

test-buckets: $(READY) $(SERVERS)/.ready
	$(BIN)/python -m pytest tests/buckets --override-ini addopts= --numprocesses 2 --dist worksteal

benchmark: $(READY)
	$(BIN)/python -m tools.benchmark

samples: $(READY)
	$(BIN)/python -m tools.make_samples

lock:
	uv pip compile --quiet pyproject.toml --extra cluster --extra hub --extra s3 --group dev --universal \
		--python-version 3.10 --no-header --no-annotate --output-file requirements/dev.txt

clean:
	rm -rf build .venv .venv-*

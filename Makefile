PYTHON ?= python3.11
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
READY := .venv/.ready
LOWEST := $(shell sed -n 's/.*"lightning>=\([0-9.]*\).*/\1/p' pyproject.toml)
LOWEST_FOLDER := .venv-lightning-$(LOWEST)

.PHONY: test test-quick test-lowest demo lint format docs benchmark ecosystem

# Many processes import the package. Where Python caches no bytecode, each would compile it.
test: lint
	$(BIN)/python -m compileall -q lit_guide callbacks
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) -m "not slow"

# The lowest Lightning that pyproject.toml admits, ahead of the pinned one on the path.
test-lowest: $(READY) $(LOWEST_FOLDER)/.ready
	PYTHONPATH="$(CURDIR)/$(LOWEST_FOLDER)" $(PYTEST)

demo: $(READY)
	@$(BIN)/lit-guide demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY)
	$(BIN)/python -W ignore -m lit_guide.callbacks._guard.pages docs/rules

benchmark: $(READY)
	$(BIN)/python benchmarks/guard_cost.py
	$(BIN)/python benchmarks/memory_cost.py
	$(BIN)/python benchmarks/speed.py

ecosystem: .venv-ecosystem/.ready
	.venv-ecosystem/bin/python ecosystem/run.py

# torch goes in first and alone, so that no other package picks another build of it.
$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements.txt)"
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(LOWEST_FOLDER)/.ready: | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(LOWEST_FOLDER) \
		lightning==$(LOWEST) pytorch-lightning==$(LOWEST)
	touch $@

.venv-ecosystem/.ready: ecosystem/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-ecosystem
	.venv-ecosystem/bin/pip install --quiet "$$(grep '^torch==' ecosystem/requirements.txt)"
	.venv-ecosystem/bin/pip install --quiet -r ecosystem/requirements.txt --editable .
	touch $@

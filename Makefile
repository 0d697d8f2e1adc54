PYTHON ?= python3.11
BIN := .venv/bin
READY := .venv/.ready

.PHONY: test demo lint format docs

test: lint
	$(BIN)/pytest -n 2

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

# torch goes in first and alone, so that no other package picks another build of it.
$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements.txt)"
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

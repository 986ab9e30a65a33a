PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: serve chat test check

serve: $(INSTALLED)
	$(BIN)/warmchat serve $(ARGS)

chat: $(INSTALLED)
	@$(BIN)/warmchat chat $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

check: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("warmchat needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

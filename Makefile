PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
GPTQ := .venv/gptq
WEB := server/warmchat/static/chat/index.html
WEB_SOURCES := $(shell find web -type d \( -name node_modules -o -name dist \) -prune -o -type f -print)
TYPES := $(BIN)/python -m warmchat.protocol.schema | node web/client/scripts/types.js

.PHONY: serve chat test test-gptq check types gpu

serve: $(INSTALLED) $(WEB)
	$(BIN)/warmchat serve $(ARGS)

chat: $(INSTALLED)
	@$(BIN)/warmchat chat $(ARGS)

test: $(INSTALLED) $(WEB)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-gptq: $(GPTQ)/installed
	$(GPTQ)/bin/pytest tests/runners/test_gptq.py $(ARGS)

check: $(INSTALLED) $(WEB)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd web && npm run check
	$(TYPES) | diff web/client/src/protocol.ts -

gpu: $(INSTALLED)
	PYTHON=$(BIN)/python tests/gpu/run

types: $(INSTALLED)
	$(TYPES) > web/client/src/protocol.ts

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("warmchat needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# An environment of its own, as gptqmodel pins another NumPy.
$(GPTQ)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(GPTQ)
	grep -v '^numpy==' constraints.txt > $(GPTQ)/constraints.txt
	$(GPTQ)/bin/pip install --constraint $(GPTQ)/constraints.txt --editable '.[dev,gptq]'
	touch $@

$(WEB): $(WEB_SOURCES) | $(INSTALLED)
	$(BIN)/python server/build_hook.py

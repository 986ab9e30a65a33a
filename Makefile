PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install
INSTALLED := .venv/installed
TOOLS := .venv/installed-tools
WEB := server/warmchat/static/chat/index.html
WEB_SOURCES := $(shell find web -type d \( -name node_modules -o -name dist \) -prune -o -type f -print)
TYPES := $(BIN)/python -m warmchat.protocol.schema | node web/client/scripts/types.js

.NOTPARALLEL:
.PHONY: serve chat tools test check check-python check-web types gpu

serve: $(INSTALLED) $(WEB)
	$(BIN)/warmchat serve $(ARGS)

chat: $(INSTALLED)
	@$(BIN)/warmchat chat $(ARGS)

tools: $(TOOLS)

# Four workers keep two cores busy, as many tests mostly wait.
test: $(TOOLS) $(WEB)
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

check: check-python check-web

check-python: $(TOOLS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-web: $(TOOLS) $(WEB)
	cd web && npm run check
	$(TYPES) | diff web/client/src/protocol.ts -

gpu: $(TOOLS)
	PYTHON=$(BIN)/python tests/gpu/run

types: $(INSTALLED)
	types="$$($(TYPES))" && printf '%s\n' "$$types" > web/client/src/protocol.ts

# Serving needs only the package, and hatchling to build the page. The tools for tests and checks include both.
$(INSTALLED): PACKAGES := . hatchling
$(TOOLS): PACKAGES := '.[dev,ray]'
$(INSTALLED) $(TOOLS): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("warmchat needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint constraints.txt --editable $(PACKAGES)
	touch $(INSTALLED) $@

$(WEB): $(WEB_SOURCES) | $(INSTALLED)
	$(BIN)/python server/build_hook.py

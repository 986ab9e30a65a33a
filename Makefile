ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
INSTALL := $(BIN)/pip install
INSTALLED := .venv/installed
TOOLS := .venv/installed-tools
WEB := server/warmchat/static/chat/index.html
SOURCES_IN = $(foreach path,$(filter-out %/node_modules %/dist,$(wildcard $1/*)),$(or $(call SOURCES_IN,$(path)),$(path)))
WEB_SOURCES := $(call SOURCES_IN,web)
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
$(TOOLS): PACKAGES := ".[dev,ray]"
$(INSTALLED) $(TOOLS): pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('warmchat needs Python 3.11 or later: set PYTHON')"
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint constraints.txt --editable $(PACKAGES)
	@$(PYTHON) -c "import pathlib, sys; [pathlib.Path(name).touch() for name in sys.argv[1:]]" $(INSTALLED) $@

$(WEB): $(WEB_SOURCES) | $(INSTALLED)
	$(BIN)/python server/build_hook.py

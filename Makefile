VERSION := $(shell cat .python-version)
BIN := .venv/bin
IS_RIGHT_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null

.PHONY: demo test lint venv

demo: .venv/.has-families
	$(BIN)/ict demo

test: .venv/.has-test
	$(BIN)/pytest

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs ict with the extra of that name, again whenever its requirements change. Only wheels are accepted, so nothing
# compiles. docopt has no wheel, but is pure Python.
.venv/.has-%: setup.cfg pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --only-binary :all: --no-binary docopt --editable ".[$*]"
	touch $@

# Makes .venv, unless it is there with the right Python. PYTHON=... names an interpreter that is not on the PATH.
.venv/pyvenv.cfg: venv
	@if $(BIN)/python $(IS_RIGHT_VERSION) && ls -d .venv/lib/*/site-packages/pip >/dev/null 2>&1; then exit 0; fi; \
	for python in "$(PYTHON)" python$(VERSION) python3 "$$(pyenv root 2>/dev/null)"/versions/$(VERSION)*/bin/python; do \
	  if "$$python" $(IS_RIGHT_VERSION); then exec "$$python" -m venv --clear .venv; fi; \
	done; \
	if command -v uv >/dev/null && uv venv --clear --seed --python $(VERSION) .venv; then exit 0; fi; \
	echo "ict needs Python $(VERSION), which was not found. Install it with 'uv python install $(VERSION)'," >&2; \
	echo "with 'pyenv install $(VERSION)' or from python.org, or name it: make PYTHON=/path/to/python$(VERSION)" >&2; \
	exit 1

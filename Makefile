PYTHON ?= python3
SITE ?= _docs
PORT ?= 8000
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The checks run one process a core, so each process gets one thread.
SERIAL := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: demo lab test test-all test-notebooks test-package lint export docs serve test-browser test-install test-oldest bench

demo: .venv/base  ## Fit the double well and a functional, and write ccnn-demo.html
	$(BIN)/ccnn demo

lab: .venv/lab  ## Open the tour in JupyterLab
	$(BIN)/jupyter lab nbs/tour.ipynb

test: lint test-notebooks test-package  ## The linters, the notebooks and the tests that are not slow

test-notebooks: .venv/dev  ## Run every notebook; `make docs` runs the same cells
	$(SERIAL) $(BIN)/nbdev_test

test-package: .venv/dev  ## Run pytest, without the slow tests
	$(SERIAL) $(BIN)/pytest -n auto --dist worksteal -m "not browser and not slow"

test-all: lint test-notebooks  ## `test` with the slow tests and the coverage limit
	$(SERIAL) $(BIN)/pytest -n auto --cov --cov-fail-under=90 --cov-report=term:skip-covered

lint: .venv/dev
	$(BIN)/python tools/check_export.py
	$(BIN)/python tools/readme.py --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: .venv/dev  ## Format the notebooks and write ccnn/ from them
	$(BIN)/ruff format -q .
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export
	$(BIN)/python tools/readme.py

docs: .venv/dev  ## Build the site in _docs/; PAGES="tour laws/*" builds only those pages
	set -f; $(BIN)/python tools/build_site.py --output "$(SITE)" $(PAGES)

serve:  ## Serve the built site on loopback; search needs a server
	@test -d "$(SITE)" || { echo 'There is no site in $(SITE). Run `make docs`.'; exit 1; }
	$(PYTHON) -m http.server $(PORT) --bind 127.0.0.1 --directory "$(SITE)"

test-browser: docs  ## Drive JupyterLab and the site in Chromium
	$(BIN)/pytest -m browser

test-install: .venv/dev  ## Install a wheel, an sdist and a git URL, and run the README's example
	$(BIN)/python tools/check_install.py

test-oldest:  ## Run the tests with every dependency at its lower bound
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^    \([a-z-]*\)>=\([0-9.]*\).*/\1==\2/p' settings.ini > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install -q -c .venv-oldest/pins.txt '.[lab,dask]' pytest hypothesis
	$(SERIAL) .venv-oldest/bin/pytest -q --ignore tests/browser -k "not stocks"

bench: .venv-peers/ready  ## Time every operation beside its fastest peer
	.venv-peers/bin/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: settings.ini constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/lab: .venv/base
	$(BIN)/pip install -q -c constraints.txt -e '.[lab]'
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -q -c constraints.txt -e '.[lab,dask,dev]'
	touch $@

.venv-peers/ready: settings.ini constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -c constraints.txt -e . -r benchmarks/requirements.txt
	touch $@

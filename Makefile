PYTHON ?= python3
BIN := .venv/bin
export COMPOSE ?= docker compose

.PHONY: demo test test-compose lint lint-deploy install

demo: install
	$(BIN)/couchside demo

# One process per core is quicker than one process on all of them.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The black-box suite against the containers. It needs Linux and a Docker engine.
test-compose: install
	TEST_CONTAINERS=1 $(BIN)/pytest tests/integration/test_service.py -k department

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

CONFIG := TZ=UTC POSTGRES_PASSWORD=x REDIS_PASSWORD=x DATA_FOLDER=/srv/x PRIVATE_ADDRESS=192.0.2.1 \
	MAIN_HOST=192.0.2.1 $(COMPOSE) --env-file /dev/null -f docker-compose.yml

# Each combination of files, with no profile and with all. It needs Compose, but no engine.
lint-deploy: install
	$(BIN)/hadolint deploy/Dockerfile
	set -e; for files in "" gpu main-host "gpu main-host" "gpu gpu-host"; do \
		for profile in none '*'; do \
			$(CONFIG) $$(for f in $$files; do echo -f deploy/$$f.yml; done) --profile "$$profile" config --quiet; \
		done; \
	done

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0 --editable '.[dev]'
	touch $@

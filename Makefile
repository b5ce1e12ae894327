PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
# Most of the tests' time goes to compiling kernels, which takes one core.
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
# pip's variables, unlike its flags, also reach the environment in which it builds the project.
INSTALL := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/python -m pip install --quiet --no-compile
NOT_INTEL_MAC := sys_platform != "darwin" or platform_machine != "x86_64"
# Modules are compiled when first imported. Without the bytecode, every process of the tests would do it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-arm test-server test-cluster test-reference test-integration test-platforms benchmark constraints

run: .venv/.with-
	$(BIN)/corewise run $(MODEL)

test: .venv/.with-test
	$(BIN)/pytest $(PARALLEL)

lint: .venv/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-arm: .venv/.with-test
	$(BIN)/pytest $(PARALLEL) -m arm

test-server: .venv/.with-test .venv/.with-server-test
	$(BIN)/pytest -m outside

test-cluster: .venv/.with-test .venv/.with-mpi .venv/.with-ray
	$(BIN)/pytest -m cluster

test-reference: .venv/.with-test .venv/.with-reference
	$(BIN)/pytest -m reference

# The three above as one run. Their tests often wait for processes and downloads, hence the third worker.
test-integration: .venv/.with-test .venv/.with-server-test,mpi,ray,reference
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'outside or cluster or reference'

test-platforms: .venv/.with-test
	$(BIN)/pytest $(PARALLEL) -m 'platforms and not slow'

benchmark: .venv/.with-reference .venv/.with-benchmarks
	$(BIN)/python -m benchmarks.compare $(ARGS)

# Pins the newest release of everything. Run .ci/run before you commit the result.
constraints:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet hatchling editables --editable '.[test,lint,server-test,mpi,ray,reference,benchmarks]'
	.venv-newest/bin/pip list --format freeze --exclude-editable --exclude pip | sed -e 's/+.*//' -e '/^llvmlite/s/$$/; $(NOT_INTEL_MAC)/' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the project with the extra that the file's name ends in.
.venv/.with-: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

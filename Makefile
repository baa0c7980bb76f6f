PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A thread each, since two torch processes that both take every core slow each other tenfold.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

LIGHT_TESTS := $(addprefix tests/,api cli config data dialects openai_api planning reporting store sweeps validation runtime/test_http.py)

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: quickstart test test-light lint test-slow soak bench bench-families bench-vision gpu-check gpu-kit bytecode sandbox-tools container-tools browser-tools slurm-tools

quickstart: $(VENV)/.has-train
	$(BIN)/rlrun launch configs/quickstart.toml

test: $(VENV)/.has-train $(VENV)/.has-dev sandbox-tools bytecode
	$(PYTEST)

# The install without extras, in an environment of its own: make test-light PYTHON=python3.13
test-light:
	$(PYTHON) -m venv --clear $(VENV)-light
	$(VENV)-light/bin/pip install --quiet -c constraints.txt . pytest pytest-xdist
	$(VENV)-light/bin/python -m pytest -q -p tests.light $(LIGHT_TESTS)

lint: $(VENV)/.has-train $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.has-train $(VENV)/.has-dev $(VENV)/.has-peers $(VENV)/.has-browser $(VENV)/.has-tensorboard $(VENV)/.has-wandb sandbox-tools container-tools browser-tools bytecode
	$(PYTEST) -m 'slow and not soak'

soak: $(VENV)/.has-train $(VENV)/.has-dev $(VENV)/.has-peers $(VENV)/.has-ray $(VENV)-oldest/.installed sandbox-tools container-tools slurm-tools
	$(BIN)/pytest -s -v -m soak

# For its options: make bench BENCH=--help
bench: $(VENV)/.has-train $(VENV)/.has-peers
	$(BIN)/python -m tests.benchmarks.speed $(BENCH)

# For its options: make bench-families BENCH=--help
bench-families: $(VENV)/.has-train $(VENV)/.has-peers
	$(BIN)/python -m tests.benchmarks.families $(BENCH)

# For its options: make bench-vision BENCH=--help
bench-vision: $(VENV)/.has-train $(VENV)/.has-vision $(VENV)/.has-peers
	$(BIN)/python -m tests.benchmarks.vision $(BENCH)

# It installs nothing, and uses the machine's own torch. For its options: make gpu-check CHECK=--help
gpu-check:
	$(PYTHON) -m tests.gpu.check $(CHECK)

# The wheels that an offline machine lacks for gpu-check. For its options: make gpu-kit KIT=--help
gpu-kit: | $(BIN)/pip
	$(BIN)/pip install --quiet packaging
	$(BIN)/python -m tests.gpu.kit $(KIT)

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the package.
bytecode: | $(BIN)/pip
	@$(BIN)/python -m compileall -q orchestrator

# On a system without apt, install these yourself.
apt_install = $(AS_ROOT) apt-get update -qq && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq

sandbox-tools:
	@command -v bwrap >/dev/null && command -v ps >/dev/null && command -v git >/dev/null || { $(apt_install) bubblewrap libseccomp2 procps git; }

container-tools:
	@command -v podman >/dev/null && command -v runc >/dev/null && /usr/bin/python3 -c 'import ctypes' || { $(apt_install) podman runc python3; }

slurm-tools:
	@command -v sbatch >/dev/null && test -x /usr/sbin/slurmctld -a -x /usr/sbin/slurmd -a -x /usr/sbin/munged || { $(apt_install) slurm-wlm munge; }

browser-tools:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || { $(apt_install) --no-install-recommends chromium fonts-dejavu-core; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

oldest = $(shell sed -nE 's/^ *"($(1))>=([0-9.]+).*/\1==\2/p' pyproject.toml)

# The oldest supported releases, which a test puts ahead of those in the environment. peft comes
# without its dependencies, since they include torch.
$(VENV)-oldest/.installed: pyproject.toml | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(@D) $(call oldest,transformers)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) $(call oldest,peft)
	touch $@

# Installs one extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist worksteal
SOURCES := $(sort $(shell find src/episodepipes pipes recipes -name '*.py'))

.PHONY: demo test integration environments newest torture bench site install

demo: install
	$(BIN)/episodepipes demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typing_of_chains.py
	$(BIN)/lint-imports
	$(PYTEST) -m 'not integration'

integration: install
	$(PYTEST) -m integration

# The tests with the oldest versions that are supported, with the newest, and beside two LeRobots. It needs micromamba.
environments:
	environments/test oldest
	environments/test newest
	environments/test lerobot
	environments/test lerobot-v2

# What a new user gets.
newest:
	environments/test newest tests/cli/test_demo.py tests/pipes/test_read_video.py tests/pipes/test_read_lerobot.py

# Longer checks of the tests and the parsers, which CI leaves out.
torture: install
	$(BIN)/python tests/mutants.py
	$(BIN)/python tests/fuzz.py all 20000 $$$$

site: install
	$(BIN)/pip install --quiet 'mkdocs>=1.6,<2'
	$(BIN)/mkdocs build --quiet
	@echo 'Open build/site/index.html. For search, run: $(BIN)/mkdocs serve'

bench: install build/peers build/lerobot
	$(BIN)/python benchmarks

# Only a peer's own process sees this folder. One that does not install is reported as absent.
build/peers: $(wildcard benchmarks/peers/*.txt) | install
	rm -rf $@
	-$(BIN)/pip install --quiet --target $@ --no-warn-conflicts -r benchmarks/peers/others.txt
	-$(BIN)/pip install --quiet --target $@ --no-deps -r benchmarks/peers/on-torch.txt

# LeRobot needs a newer Python and other versions of our dependencies, and torchcodec needs FFmpeg's libraries.
build/lerobot:
	-micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge python=3.12 ffmpeg pip
	-PIP_CONSTRAINT=/dev/null $@/bin/pip install --quiet . 'lerobot[dataset]' psutil

# A strict editable install links each source file, which lets mypy and import-linter see pipes/ and recipes/
# inside the package. It is therefore redone when the list of files changes.
STAMP := build/installed-$(firstword $(shell echo $(SOURCES) | cksum))

install: $(STAMP)

$(STAMP): pyproject.toml .venv/ready
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings editable_mode=strict
	rm -f build/installed-*
	touch $@

# s3fs pins botocore, and moto takes any boto3. Asked for both at once, pip tries each newer boto3 for many minutes.
.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet s3fs
	$(BIN)/pip install --quiet "boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	touch $@

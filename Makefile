MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
VENV ?= .venv
IPEX_VENV ?= .venv-ipex

.PHONY: run test bench test-ipex test-qemu

run: $(VENV)/installed
	$(VENV)/bin/cpullm-ipex serve $(MODEL) $(ARGS)

test: $(VENV)/installed-dev
	ci/check.sh $(VENV) $(ARGS)

bench: $(VENV)/installed
	$(VENV)/bin/cpullm-ipex bench $(MODEL) $(ARGS)

test-ipex: $(IPEX_VENV)/installed-ipex
	$(IPEX_VENV)/bin/python -c "import intel_extension_for_pytorch"
	$(IPEX_VENV)/bin/pytest tests/plugin/test_ipex.py tests/plugin/generation $(ARGS)

test-qemu: $(VENV)/installed
	ci/qemu.sh $(VENV) $(ARGS)

$(VENV)/installed: pyproject.toml .python-version ci/setup.sh
	ci/setup.sh $(VENV)
	touch $@

$(VENV)/installed-dev: pyproject.toml .python-version ci/setup.sh
	ci/setup.sh $(VENV) dev
	touch $@

$(IPEX_VENV)/installed-ipex: pyproject.toml ci/setup.sh
	ci/setup.sh $(IPEX_VENV) ipex,test
	touch $@

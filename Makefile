# Each target does its own set-up. CONTRIBUTING.md describes the targets and the variables.
PYTHON ?= python3
VENV ?= .venv

ifeq ($(SETUP),no)
RUN := $(PYTHON)
needs =
else
RUN := $(abspath $(VENV))/bin/python
needs = $(addprefix $(VENV)/.installed-,$(1))
# Tests and benchmarks start fairseq's commands, which have to come from the same environment.
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

TESTING := $(call needs,test triton)

.PHONY: set-up test test-kaldi test-docs test-asan test-gpu test-install test-package check-gpu
.PHONY: demo bench lint dist
.NOTPARALLEL:
.SECONDARY:

test: $(TESTING)
	$(RUN) -m pytest -n 2 --dist worksteal -m "not kaldi" $(ARGS)

set-up: $(TESTING) $(call needs,lint)

test-kaldi: $(TESTING)
	$(RUN) scripts/set_up_kaldi.py build/kaldi
	PATH="$$PATH:$(abspath build/kaldi/bin)" $(RUN) -m pytest tests/speech/test_kaldi.py $(ARGS)

test-docs: $(TESTING)
	$(RUN) -m pytest tests/docs $(ARGS)

test-install:
	$(PYTHON) scripts/check_install.py .

test-package: dist
	$(PYTHON) scripts/check_install.py dist/*.whl "git+file://localhost$(CURDIR)"

# A copy of the package gets the checked kernels. The C++ library is preloaded for torch's exceptions.
test-asan: $(TESTING)
	mkdir -p build/asan
	cp -R fairseq_plugin hatch_build.py build/asan
	rm -f build/asan/fairseq_plugin/kernels/native/*.so
	CXX="$(CXX) -fsanitize=address --param asan-instrumentation-with-call-threshold=0 -g1" $(RUN) build/asan/hatch_build.py
	PYTHONPATH=$(abspath build/asan) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(RUN) -m pytest --capture=sys tests/kernels/test_native.py \
		tests/engine/test_native_runner.py $(ARGS)

test-gpu: $(TESTING)
	@$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(RUN) -m pytest -m gpu $(ARGS)

# Without CTranslate2, as when offline, only its figures are left out.
check-gpu: $(TESTING)
	-$(if $(TESTING),$(RUN) -m pip install --quiet --retries 0 --timeout 5 ctranslate2)
	$(RUN) -m benchmarks.check_gpu $(ARGS)

demo: $(call needs,plugin)
	$(RUN) -m benchmarks.demo

bench: $(addprefix bench-,beam threads scoring decoders guided refine pipeline device)

bench-device: $(call needs,triton)
	$(RUN) -m benchmarks device $(ARGS)

bench-%: $(call needs,bench)
	$(RUN) -m benchmarks $* $(ARGS)

lint: $(call needs,lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	lint-imports

# auditwheel gives the wheel its manylinux tag, and refuses one that has no kernels.
dist:
	$(PYTHON) -m venv build/dist-tools
	build/dist-tools/bin/pip install --quiet build auditwheel patchelf twine
	rm -rf dist build/wheel
	build/dist-tools/bin/python -m build --outdir build/wheel
	PATH="$(abspath build/dist-tools/bin):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist
	build/dist-tools/bin/twine check --strict dist/*

# Even an editable install holds copies of the .pth file, the user-dir and the configs, and
# builds the native kernels.
$(VENV)/.installed-plugin: pyproject.toml fairseq_plugin.pth user_dir/__init__.py \
		$(shell find configs -type f) hatch_build.py \
		$(wildcard $(addprefix fairseq_plugin/kernels/native/,*.cpp *.h sources.py))
	$(PYTHON) scripts/set_up.py $(VENV) plugin
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed-plugin
	$(PYTHON) scripts/set_up.py $(VENV) $*
	@touch $@

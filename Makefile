export PATH := $(CURDIR)/.venv/bin:$(HOME)/.cargo/bin:$(PATH)
PYTHON ?= python3
INSTALL := .venv/bin/uv pip install --quiet --python .venv/bin/python
FROM_CHECKOUT := PYTHONPATH=$(CURDIR)/python
FUZZ_SECONDS ?= 600
# These are long and work in processes of their own, so `make -j2` runs them beside the rest.
PROCESS_TESTS := tests/test_deployment.py tests/test_mock_driver.py

.PHONY: demo install develop test test-rust test-python test-processes lint bench gpu wheel c-library onnx-types fuzz system

demo: install .venv/group-demo
	python examples/demo.py

## An optimized build, installed in .venv with the `tilery` command.
install: system .venv/bin/uv
	$(INSTALL) --reinstall-package tilery .

## A quick build that runs from the checkout, with PYTHONPATH=python.
develop: system
	cargo build --locked --workspace --all-targets
	ln -sf $${CARGO_TARGET_DIR:-$(CURDIR)/target}/debug/libtilery_native.so python/tilery/_native.abi3.so

test: test-rust test-python test-processes

test-rust: develop
	cargo test --locked --workspace

test-python: develop .venv/group-test
	$(FROM_CHECKOUT) python -m pytest $(addprefix --ignore=,$(PROCESS_TESTS))

test-processes: develop .venv/group-test
	$(FROM_CHECKOUT) python -m pytest $(PROCESS_TESTS)

lint: system .venv/group-test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	ruff format --check
	ruff check
	mypy

bench: install .venv/group-bench
	python bench/race.py --unpinned
	python bench/race.py --peers= ssdlite faster_rcnn
	python bench/race.py --wider
	python bench/race.py --unpinned --peers= minilm_fused minilm_fused_int8 minilm_int4 minilm_int4_int8
	python bench/decode.py
	python bench/sweep.py
	python bench/matmul.py
	python bench/vendors.py
	python bench/deployment.py
	python bench/tuning.py

## The tests and the benchmark that need an NVIDIA GPU. It looks for one before it builds anything.
gpu:
	@$(PYTHON) -c 'import ctypes, sys; sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0))' 2>/dev/null \
		|| { echo "There is no NVIDIA GPU with a working driver here, so nothing was tested or measured."; exit 1; }
	$(MAKE) install .venv/group-gpu
	scripts/test-gpu; tested=$$?; python bench/gpu.py && exit $$tested

## A wheel in dist/, tried in an environment of its own.
wheel: system .venv/group-package
	rm -rf dist
	maturin build --locked --release --auditwheel repair --out dist
	scripts/try-wheel dist/*.whl

## target/release/libtilery_runtime.so, for crates/runtime/include/tilery.h. It needs no LLVM.
c-library:
	cargo rustc --locked --release -p tilery-runtime --features c-api --crate-type cdylib

## Regenerates the Rust types of ONNX's schema, from the `onnx` package. It needs `protoc`.
onnx-types: .venv/group-reference
	cargo run --locked --manifest-path scripts/onnx-types/Cargo.toml --target-dir target/onnx-types -- \
		"$$(python -c 'import onnx; print(onnx.__path__[0])')" crates/onnx/src/proto

fuzz: develop .venv/group-test
	cargo install --locked cargo-fuzz
	$(FROM_CHECKOUT) python fuzz/seed.py
	for target in onnx script program; do \
		cargo fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 || exit; \
	done

system:
	@scripts/setup

.venv/bin/uv: | system
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --disable-pip-version-check uv

.venv/group-%: pyproject.toml .venv/bin/uv
	$(INSTALL) --group $*
	touch $@

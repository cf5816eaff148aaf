# Each target makes the environment that it needs. All it takes is Python 3.10 or later and make.
PYTHON ?= python3
TEST_TORCH = torch==2.13.0
TENSORFLOW = tensorflow-cpu==2.22.0

.PHONY: demo test interop integrations docs fuzz matrix windows bench proto clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --ignore tests/interop --ignore tests/integrations

interop: .venv-interop/ready
	.venv-interop/bin/python -c "import tensorflow, tensorflow_datasets"
	.venv-interop/bin/pytest tests/interop

integrations: .venv-integrations/ready
	.venv-integrations/bin/pytest tests/integrations

docs: .venv-docs/ready
	.venv-docs/bin/mkdocs build

fuzz: .venv-fuzz/ready
	.venv-fuzz/bin/python tests/fuzz/run.py $(ARGS)

matrix:
	$(PYTHON) tests/matrix.py $(ARGS)

windows:
	$(PYTHON) tests/windows.py $(ARGS)

bench: .venv-bench/lite/ready .venv-bench/tensorflow/ready .venv-bench/tfx/ready
	.venv-bench/lite/bin/python benchmarks/run.py --chart docs/speed.svg
	.venv-bench/lite/bin/python benchmarks/subsets.py
	.venv-bench/lite/bin/python benchmarks/epoch_start.py
	.venv-bench/lite/bin/python benchmarks/large_records.py
	.venv-bench/lite/bin/python benchmarks/episodes.py
	.venv-bench/lite/bin/python benchmarks/rewriting.py
	.venv-bench/lite/bin/python benchmarks/lopsided.py
	.venv-bench/lite/bin/python benchmarks/parquet_memory.py
	.venv-bench/lite/bin/python benchmarks/expanding.py
	.venv-bench/lite/bin/python benchmarks/loader_memory.py

proto: .venv-proto/ready
	.venv-proto/bin/python proto/compile.py

clean:
	rm -rf .venv .venv-* build *.egg-info .mypy_cache .pytest_cache .ruff_cache

%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PACKAGES)
	touch $@

.venv-demo/ready: PACKAGES = --editable .
.venv/ready: PACKAGES = $(TEST_TORCH) --editable '.[test]'
.venv-interop/ready: PACKAGES = $(TENSORFLOW) tensorflow-datasets importlib_resources pytest hypothesis --editable '.[opencv,snappy]'
.venv-integrations/ready: PACKAGES = $(TEST_TORCH) --requirement tests/integrations/requirements.txt
.venv-docs/ready: PACKAGES = 'mkdocs>=1.6,<2' 'mkdocstrings-python>=2,<3' --editable .
.venv-fuzz/ready: PACKAGES = atheris --editable '.[isal,snappy,zstd]'
.venv-bench/lite/ready: PACKAGES = $(TEST_TORCH) tfrecord==1.14.6 --editable '.[opencv,isal,remote,parquet]'
.venv-bench/tensorflow/ready: PACKAGES = $(TENSORFLOW) pillow
.venv-bench/tfx/ready: PACKAGES = tfx-bsl==1.21.0
# Code from a later compiler does not load on protobuf 4.22. This one needs Python 3.12 or older.
.venv-proto/ready: PACKAGES = grpcio-tools==1.62.3

# The environments that hold this package follow its dependencies.
.venv-demo/ready .venv/ready .venv-interop/ready .venv-integrations/ready .venv-docs/ready .venv-fuzz/ready .venv-bench/lite/ready: pyproject.toml
.venv-integrations/ready: tests/integrations/requirements.txt

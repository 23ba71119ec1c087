#!/usr/bin/env bash
# On a machine with a CUDA GPU: the parity tests, then stage times on it.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
"$python" -c 'import torch; print(torch.cuda.get_device_name())'
"$python" -m pytest tests/test_gpu.py
"$python" -m benchmarks.speed --device cuda "$@"

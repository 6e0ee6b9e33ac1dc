"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter.

They need no network, no Java and nothing of tests/conftest.py.
"""

import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def triton_anywhere(monkeypatch):
    monkeypatch.setattr("torchberry.engine.loading.plan.tries_triton", lambda _device: True)

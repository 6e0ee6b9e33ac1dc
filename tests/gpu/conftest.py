"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter.

They need no network, no Java and nothing of tests/conftest.py.
"""

import pytest

import tests.rigs.interpreter  # noqa: F401
from torchberry.engine.loading.gpu_check import Verdict


@pytest.fixture
def triton_anywhere(monkeypatch):
    monkeypatch.setattr("torchberry.engine.loading.plan.tries_triton", lambda _device: True)


@pytest.fixture
def unchecked(triton_anywhere, monkeypatch):
    """The check on loading, which takes seconds, has tests of its own."""
    monkeypatch.setattr("torchberry.engine.loading.runner.check_gpu", lambda own: Verdict(own.most))

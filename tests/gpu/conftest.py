"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter.

They need no network, no Java and nothing of tests/conftest.py.
"""

import pytest

import tests.rigs.interpreter  # noqa: F401


@pytest.fixture
def triton_anywhere(monkeypatch):
    monkeypatch.setattr("torchberry.engine.loading.plan.tries_triton", lambda _device: True)

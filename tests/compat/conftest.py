import asyncio

import pytest

from tests.rigs.apis import ListeningGateway, clients_of, clients_onto

# They run in processes of their own. Their conftest would keep this one from downloading models.
collect_ignore = ["clients"]


@pytest.fixture
def gateway():
    return ListeningGateway()


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def lasting_loop(anyio_backend):
    """gRPC tells a loop of its calls' ends even after a test, and fails if that loop is closed."""
    yield
    await asyncio.sleep(0.1)


@pytest.fixture
async def apis(gateway, lasting_loop):
    async with clients_onto(gateway) as clients:
        yield clients


@pytest.fixture
def clients(server):
    with clients_of(server) as real:
        yield real

import pytest

from tests.rigs.apis import ListeningGateway, clients_of, clients_onto


@pytest.fixture
def gateway():
    return ListeningGateway()


@pytest.fixture
async def apis(gateway):
    async with clients_onto(gateway) as clients:
        yield clients


@pytest.fixture
def clients(server):
    with clients_of(server) as real:
        yield real

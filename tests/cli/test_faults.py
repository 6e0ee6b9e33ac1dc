"""Each fault strikes the real TorchServe under 16 streams, which must end as if it had not."""

import re
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.rigs.faults import (
    NAME,
    POISON,
    caught_midway,
    holding,
    second_version,
    seeded,
    undisturbed,
)
from tests.rigs.server import ErrorResponse, alive, serve_backends, wait_until
from tests.rigs.stock import StockTorchServe


@pytest.fixture
def midway(faulty, switches, sixteen, right):
    return caught_midway(faulty, switches, sixteen)


def versions(server):
    models = server.ask("{ models { version ready isDefault } }")
    return {model["version"]: (model["ready"], model["isDefault"]) for model in models}


def test_the_streams_are_of_every_kind(right):
    assert len(right[12]) == 3
    assert re.fullmatch("([a-z][0-9]){32}", right[14][0][0])
    _, _, reason, [call] = right[15][0]
    assert (reason, call["name"]) == ("TOOL_CALLS", "unlock")
    assert len({str(choices) for choices in right}) == 16


def test_a_killed_worker(faulty, midway, right):
    resumed = faulty.metric("resumptions_total")
    with midway as streams:
        faulty.workers()[0].kill()
        wait_until(lambda: faulty.health_status() == 503)
    assert streams.results() == right
    wait_until(lambda: faulty.health_status() == 200)
    wait_until(lambda: faulty.metric("resumptions_total") == resumed + 16)


def test_a_killed_worker_under_a_scored_prompt(faulty, switches):
    input = seeded(0) | {"prompt": "A long story. " * 20, "promptLogprobs": True}
    ask = partial(faulty.query, "completion", input, "prompt { tokenId logprob } choices { text }")
    with ThreadPoolExecutor(1) as pool:
        with holding(switches):
            asked = pool.submit(ask)
            wait_until(lambda: faulty.load() == (1, 0))
            faulty.workers()[0].kill()
        assert asked.result() == ask() and len(asked.result()["prompt"]) == 280


def test_a_worker_stopped_with_sigstop(faulty, midway, right):
    with midway as streams:
        [worker] = faulty.workers()
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: not alive([worker]))
    assert streams.results() == right


def test_a_stuck_engine_thread(faulty, switches, midway, right):
    with midway as streams:
        [worker] = faulty.workers()
        (switches / "stick").touch()
        wait_until(lambda: not alive([worker]))
    assert streams.results() == right


def test_a_request_that_kills_each_worker_it_meets_fails_alone(faulty, midway, right):
    with ThreadPoolExecutor(1) as pool, midway as streams:
        [worker] = faulty.workers()
        killer = pool.submit(faulty.query, "completion", POISON)
        wait_until(lambda: not alive([worker]))
    assert streams.results() == right
    assert "crashed the model's worker" in killer.exception().message


def test_a_killed_torchserve(faulty, midway, right):
    with midway as streams:
        orphans = faulty.workers()
        faulty.jvm().kill()
        wait_until(lambda: not alive(orphans))
    assert streams.results() == right
    assert "TorchServe ended" in faulty.logs()


def test_renewals_of_keys_that_expire_in_seconds(faulty, midway, right):
    keys, resumed = set(), faulty.metric("resumptions_total")
    with midway as streams:
        wait_until(lambda: keys.add(faulty.keys()["inference"]["key"]) or len(keys) == 4)
    assert streams.results() == right
    assert faulty.metric("resumptions_total") == resumed


def test_scaling_to_two_workers_and_back(faulty, switches, sixteen, midway, right):
    def scale(count):
        faulty.manage("PUT", f"/models/{NAME}", min_worker=count, synchronous="true")
        wait_until(lambda: len(faulty.workers()) == count)

    with midway as streams:
        scale(2)
    assert streams.results() == right
    resumed = faulty.metric("resumptions_total")
    for _ in range(10):  # until the worker that goes has had some of the streams
        with caught_midway(faulty, switches, sixteen) as streams:
            scale(1)
        assert streams.results() == right
        if faulty.metric("resumptions_total") > resumed:
            return
        scale(2)
    pytest.fail("the second worker never got a stream")


def test_a_new_default_version_and_a_worker_that_torchserve_gives_up_on(
    faulty, archive, switches, sixteen, midway, right
):
    second_version(archive, faulty.state / "model_store" / "new.mar", maxRetryTimeoutInSec=0)
    with midway as streams:
        faulty.manage("POST", "/models", url="new.mar", initial_workers=1, synchronous="true")
        assert faulty.manage("PUT", f"/models/{NAME}/2.0/set-default").is_success
        wait_until(lambda: versions(faulty) == {"1.0": (True, False), "2.0": (True, True)})
    assert streams.results() == right
    newer = undisturbed(faulty, sixteen)
    assert newer != right
    assert undisturbed(faulty, [("completion", seeded(0) | {"model": f"{NAME}@1.0"})]) == right[:1]

    with caught_midway(faulty, switches, sixteen) as streams:
        [worker] = faulty.manage("GET", f"/models/{NAME}/2.0").json()[0]["workers"]
        next(each for each in faulty.workers() if each.pid == worker["pid"]).kill()
    assert streams.results() == newer
    assert "TorchServe has given up" in faulty.logs()

    unregistering = caught_midway(faulty, switches, sixteen[:1])
    with unregistering as streams:
        faulty.manage("PUT", f"/models/{NAME}/1.0/set-default")
        assert faulty.manage("DELETE", f"/models/{NAME}/2.0").is_success
    with pytest.raises(ErrorResponse, match="MODEL_NOT_FOUND"):
        streams.results()
    wait_until(lambda: versions(faulty) == {"1.0": (True, True)})


@pytest.fixture
def unused_hub():
    """An archive needs no network, so nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        yield f"http://127.0.0.1:{hub.getsockname()[1]}"
        assert not select.select([hub], [], [], 0)[0]


def test_one_of_two_backends_killed_and_back(
    faulty, archive, switches, sixteen, right, tmp_path, unused_hub
):
    environment = {"FAULT_SWITCHES": str(switches), "HF_ENDPOINT": unused_hub}
    stock = StockTorchServe(tmp_path / "stock", archive, **environment)

    def stock_serves():
        """The request log says where each request ended."""
        count = len(gateway.requests())
        undisturbed(gateway, sixteen)
        wait_until(lambda: len(gateway.requests()) == count + 16)
        return stock.table["inference"] in {line["backend"] for line in gateway.requests()[count:]}

    with serve_backends(tmp_path, [stock.table, faulty.table]) as gateway:
        assert "No answer yet from https://127.0.0.1" in gateway.output.read_text()
        with stock.running() as kill:
            wait_until(stock_serves, 180)
            with caught_midway(gateway, switches, sixteen) as streams:
                assert 0 < faulty.load()[0] < 16
                kill()
                wait_until(lambda: faulty.load() == (16, 0))
        assert streams.results() == right
        assert not stock_serves()
        assert (gateway.health_status(), gateway.metric("backend_up")) == (200, 1)
        with stock.running():
            wait_until(stock_serves, 180)
            assert undisturbed(gateway, sixteen) == right
            untrusting = {name: value for name, value in stock.table.items() if name != "ca_file"}
            with serve_backends(tmp_path / "wary", [untrusting]) as wary:
                assert "CERTIFICATE_VERIFY_FAILED" in wary.output.read_text()
                assert (wary.health_status(), wary.metric("backend_up")) == (503, 0)

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs.models import SMOL
from tests.rigs.server import Refusal, serve, wait_until

NAME = "SmolLM2-135M-Instruct"


def seeded(seed, length=64):
    lengths = {"minTokens": length, "maxTokens": length}
    return {"prompt": f"Story number {seed}: once", "seed": [seed], **lengths}


def written(chunks):
    chunks = sorted(chunks, key=lambda chunk: chunk["index"])
    ids = [token["tokenId"] for chunk in chunks for token in chunk["tokens"]]
    return "".join(chunk["delta"] for chunk in chunks), ids


def undisturbed(server, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(
            pool.map(lambda each: written(list(server.subscribe("completion", each))), inputs)
        )


def test_streams_carry_on_after_kill_9_with_the_same_tokens(server):
    inputs = [seeded(seed, 128) for seed in range(13)]
    vector = {"start": 1, "end": 2, "embeddings": [0.01 * (n % 7) for n in range(576)]}
    inputs += [
        seeded(13, 128) | {"softPrompts": [vector], "repetitionPenalty": 1.2},
        seeded(14, 128) | {"n": 3, "frequencyPenalty": 0.5, "noRepeatNgram": 3},
        seeded(15, 128) | {"beams": {"width": 2, "type": "STOCHASTIC"}},
    ]
    right = undisturbed(server, inputs)
    received = [[] for _ in inputs]

    def read(input, chunks):
        for chunk in server.subscribe("completion", input):
            chunks.append(chunk)

    with ThreadPoolExecutor(16) as pool:
        readers = pool.map(read, inputs, received)
        wait_until(lambda: all(written(chunks)[1] for chunks in received[:-1]))
        os.kill(
            server.manage("GET", f"/models/{NAME}").json()[0]["workers"][0]["pid"], signal.SIGKILL
        )
        assert not any(chunk["finishReason"] for chunks in received for chunk in chunks)
        health = server.url.replace("graphql", "health")
        wait_until(lambda: server.http.get(health).status_code == 503)
        list(readers)
    assert [written(chunks) for chunks in received] == right
    wait_until(lambda: server.http.get(health).status_code == 200)


def test_streams_run_on_through_renewals_of_keys_that_expire_in_seconds(tmp_path):
    with serve(tmp_path, SMOL, TS_TOKEN_EXPIRATION_TIME_MIN="0.05") as server:
        keys, stream = set(), server.subscribe("completion", seeded(1, 3000))
        while len(keys) < 5:
            assert next(stream)["finishReason"] is None
            keys.add(server.keys()["inference"]["key"])
        stream.close()
        assert server.ask("{ models { ready } }") == [{"ready": True}]


def test_the_management_api_scales_and_unregisters_under_a_stream(tmp_path):
    with serve(tmp_path, SMOL) as server:
        inputs = [seeded(seed, 24) for seed in range(6)]
        right = undisturbed(server, inputs)
        for count in (2, 1):
            server.manage("PUT", f"/models/{NAME}", min_worker=count, synchronous="true")
            wait_until(lambda count=count: len(server.workers()) == count)
            assert undisturbed(server, inputs) == right
        stream = server.subscribe("completion", seeded(1, 8000))
        next(stream)
        assert server.manage("DELETE", f"/models/{NAME}").status_code == 200
        with pytest.raises(Refusal) as refusal:
            list(stream)
        assert refusal.value.extensions["code"] == "MODEL_NOT_FOUND"
        wait_until(lambda: server.ask("{ models { name } }") == [])

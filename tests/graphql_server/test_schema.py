import gc
from pathlib import Path

import pytest
from graphql import build_schema, execute, get_introspection_query, parse, specified_scalar_types

from tests.rigs.scripted import ScriptedGateway, write
from torchberry.api.events import CallPart, Sampled, Token
from torchberry.api.requests import Completion
from torchberry.graphql_server.execution import Operation, prepare
from torchberry.graphql_server.operations import Context
from torchberry.graphql_server.schema import executable, schema

EXPORTED = Path(__file__).parents[2] / "schema.graphql"


def test_the_committed_schema_is_current():
    advice = "Run: torchberry schema > schema.graphql"
    assert EXPORTED.read_text() == schema.as_str() + "\n", advice


def test_every_type_field_and_value_is_described():
    undescribed = []
    for name, type_ in build_schema(EXPORTED.read_text()).type_map.items():
        if not name.startswith("__") and name not in specified_scalar_types:
            parts = {"": type_, **getattr(type_, "fields", {}), **getattr(type_, "values", {})}
            undescribed += [(name, part) for part in parts if not parts[part].description]
    assert undescribed == []


@pytest.mark.anyio
@pytest.mark.parametrize(
    "query",
    [
        get_introspection_query(),
        """{ generation(key: "0123456789abcdef") {
          __typename key model status softPromptIds error { code message }
          usage { promptTokens cachedTokens completionTokens totalTokens }
          choices {
            index words: text reasoning finishReason seed score @skip(if: false)
            toolCalls { callId name arguments } tokens { ...T alternatives { ...T } }
          }
        } } fragment T on Token { tokenId text bytes logprob logits }""",
    ],
    ids=["introspection", "a generation"],
)
async def test_results_are_those_of_graphql_cores_own_executor(query):
    gateway = ScriptedGateway()
    context = Context(gateway)
    async with gateway.resumable.generate(
        "0123456789abcdef", Completion(prompt="a"), ""
    ) as generation:
        write(generation, "é")
        token = Token(7, b"\xf0", -1.5, [Token(8, b"x", -9999.0)], b"\0\1")
        generation.apply(Sampled(0, token, "", reasoning="Hm", calls=[CallPart(0, "f", "{")]))
        expected = execute(executable, parse(query), context_value=context)
        expected = await expected if "generation" in query else expected
        assert not expected.errors
        assert await (await prepare(Operation(query), context)).result() == expected.formatted


@pytest.mark.anyio
async def test_a_stream_keeps_nothing_of_the_chunks_that_it_has_sent():
    gateway = ScriptedGateway()
    query = 'subscription { completion(input: {prompt: "a"}) { delta tokens { text } } }'
    run = await prepare(Operation(query), Context(gateway))
    results, counts = run.results(), []
    await anext(results)
    for _ in range(2):
        for _ in range(1000):
            write(gateway.running[0], "a")
            assert (await anext(results))["data"]["completion"]["delta"] == "a"
        gc.collect()
        counts.append(len(gc.get_objects()))
    await results.aclose()
    assert counts[1] - counts[0] < 1000

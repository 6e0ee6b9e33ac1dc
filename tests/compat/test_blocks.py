"""`/v1/responses` and `/v1/messages` give a reply as blocks, the same whole as streamed."""

import copy
import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.rigs.apis import named_events, sampled
from torchberry.api.errors import ErrorCode, Failure
from torchberry.api.events import CallPart, Ended, FinishReason

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]
STOP, LENGTH = FinishReason.STOP, FinishReason.LENGTH
WORDS = st.text('a "\\\n\u2028😀', max_size=5)
CUTS = st.lists(st.integers(0, 100), max_size=8)


def of_response(output):
    return [
        (item["name"], json.loads(item["arguments"]))
        if item["type"] == "function_call"
        else (item["content"][0]["type"], item["content"][0]["text"])
        for item in output
    ]


def gathered_output(events):
    """From the deltas alone. Each `done` event must agree with them."""
    output, is_open = [], False
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events[2:-1]:
        _, what, step = event["type"].split(".")
        if (what, step) == ("output_item", "added"):
            assert not is_open
            output.append(copy.deepcopy(event["item"]))
            is_open = True
        item = output[-1]
        assert is_open and event["output_index"] == len(output) - 1
        parts = item.get("summary" if "summary_index" in event else "content")
        if what == "output_item":
            if step == "done":
                item["status"], is_open = event["item"]["status"], False
                assert item == event["item"]
            continue
        assert event["item_id"] == item["id"]
        if step == "added":
            parts.append(event["part"])
            continue
        holder, field = (parts[0], "text") if parts else (item, "arguments")
        if step == "delta":
            holder[field] += event["delta"]
        else:
            assert holder[field] == event.get("part", event)[field]
    assert not is_open
    return output


def of_message(content):
    kinds = {"thinking": "reasoning_text", "text": "output_text"}
    return [
        (block["name"], block["input"])
        if block["type"] == "tool_use"
        else (kinds[block["type"]], block[block["type"]])
        for block in content
    ]


def gathered_content(events):
    content = []
    for index, run in itertools.groupby(events[1:-2], lambda event: event["index"]):
        start, *deltas, stop = run
        assert (index, stop["type"]) == (len(content), "content_block_stop")
        block = start["content_block"]
        for event in deltas:
            [(field, text)] = [each for each in event["delta"].items() if each[0] != "type"]
            block[field] = block.get(field, "") + text
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
        content.append(block)
    return content


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(reasoning=WORDS, text=WORDS, values=st.lists(WORDS, max_size=3), cuts=CUTS)
async def test_however_tokens_cut_a_reply_its_blocks_are_the_same(
    apis, gateway, reasoning, text, values, cuts
):
    calls = [(f"f{index}", {"a": value}) for index, value in enumerate(values)]
    letters = [("reasoning", each) for each in reasoning] + [("text", each) for each in text]
    for index, (_, arguments) in enumerate(calls):
        letters += [(index, each) for each in ["", *json.dumps(arguments, ensure_ascii=False)]]
    cuts = sorted(cut % (len(letters) + 1) for cut in cuts)
    gateway.events = []
    for start, end in itertools.pairwise([0, *cuts, len(letters)]):
        runs = itertools.groupby(letters[start:end], lambda letter: letter[0])
        own = {kind: [letter for _, letter in run] for kind, run in runs}
        said, thought = ("".join(own.pop(kind, "")) for kind in ("text", "reasoning"))
        parts = [CallPart(i, None if run[0] else f"f{i}", "".join(run)) for i, run in own.items()]
        gateway.events.append(sampled(1, said, reasoning=thought, calls=parts))
    gateway.events += [sampled(2, "", FinishReason.TOOL_CALLS if calls else STOP), Ended()]
    right = [("reasoning_text", reasoning)] * bool(reasoning)
    right += [("output_text", text)] * bool(text or not calls) + calls

    events = named_events((await apis.post("responses", input="Hi", stream=True)).text)
    assert gathered_output(events) == events[-1]["response"]["output"]
    assert of_response(events[-1]["response"]["output"]) == right
    assert of_response((await apis.post("responses", input="Hi")).json()["output"]) == right

    events = named_events((await apis.post("messages", messages=HI, stream=True)).text)
    assert of_message(gathered_content(events)) == right
    assert of_message((await apis.post("messages", messages=HI)).json()["content"]) == right


async def test_text_that_comes_during_a_call_follows_it(apis, gateway):
    gateway.events = [
        sampled(1, "", calls=[CallPart(0, "f", "{")]),
        sampled(2, "held", calls=[CallPart(0, None, "}")]),
        sampled(3, " back", FinishReason.TOOL_CALLS),
        Ended(),
    ]
    events = named_events((await apis.post("responses", input="Hi", stream=True)).text)
    assert of_response(gathered_output(events)) == [("f", {}), ("output_text", "held back")]


async def test_a_call_that_is_cut_short_says_so(apis, gateway):
    cut = CallPart(0, "f", '{"text": "Riv')
    gateway.events = [sampled(1, "So"), sampled(2, "", LENGTH, calls=[cut]), Ended()]
    events = named_events((await apis.post("responses", input="Hi", stream=True)).text)
    assert [item["status"] for item in gathered_output(events)] == ["completed", "incomplete"]
    assert events[-1]["type"] == "response.incomplete"
    message = (await apis.post("messages", messages=HI, max_tokens=2)).json()
    assert (message["stop_reason"], message["content"][1]["input"]) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("last", "reason", "sequence"),
    [
        (sampled(1, "a", STOP), "end_turn", None),
        (sampled(1, "a", STOP, stop_text="END"), "stop_sequence", "END"),
        (sampled(1, "a", LENGTH), "model_context_window_exceeded", None),
    ],
)
async def test_a_message_says_why_it_ended(apis, gateway, last, reason, sequence):
    gateway.events = [last, Ended()]
    fields = {"messages": HI, "max_tokens": 9}
    events = named_events((await apis.post("messages", **fields, stream=True)).text)
    for told in (events[-2]["delta"], (await apis.post("messages", **fields)).json()):
        assert (told["stop_reason"], told["stop_sequence"]) == (reason, sequence)


async def test_a_failure_after_the_first_token_ends_the_stream(apis, gateway):
    gateway.events = [sampled(1, "a"), Failure(ErrorCode.UNAVAILABLE, "No worker.")]
    *_, error, failed = named_events((await apis.post("responses", input="Hi", stream=True)).text)
    assert error["message"] == failed["response"]["error"]["message"] == "No worker."
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    *_, error = named_events((await apis.post("messages", messages=HI, stream=True)).text)
    assert error == {"type": "error", "error": {"type": "api_error", "message": "No worker."}}

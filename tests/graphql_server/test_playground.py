"""The playground in Chromium, before the real server and model. tests/playground has the rest."""

import base64
import itertools
import json
import math
import re

import pytest
from playwright.sync_api import expect

from tests.rigs.models import SMOL, tokenizer_of
from tests.rigs.server import wait_until
from tests.rigs.web import Relay, chromium, complete, send, set_controls

FIND = "query ($key: ID!) { generation(key: $key) { status choices { text } } }"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


class Visit:
    """A browser profile, with all that its pages subscribe to and all that goes wrong in them."""

    def __init__(self, context, server):
        self.context, self.server, self.sent, self.faults = context, server, [], []

    def open(self, url):
        page = self.context.new_page()
        page.on("pageerror", self.faults.append)
        page.on("websocket", lambda socket: socket.on("framesent", self.sent.append))
        page.goto(url)
        return page

    @property
    def keys(self):
        return list(dict.fromkeys(re.findall(r'"key":"([^"]+)"', "".join(self.sent))))

    def generation(self):
        return self.server.ask(FIND, key=self.keys[-1])

    def text(self):
        return self.generation()["choices"][0]["text"]


@pytest.fixture
def visit(browser, server):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        visit = Visit(context, server)
        yield visit
        for key in visit.keys:
            server.ask("mutation ($key: ID!) { cancelGeneration(key: $key) { key } }", key=key)
        assert visit.faults == []


def grows(output):
    before = output.text_content()
    return wait_until(lambda: len(now := output.text_content()) > len(before) + 10 and now)


def test_an_answer_survives_a_reload_a_second_tab_a_cut_and_a_silent_link(visit, relay, server):
    page = visit.open(relay.url)
    # Sampled with no seed, so that a second generation would have another text.
    set_controls(page, Temperature=1.5, Max_tokens=8000, Min_tokens=8000)
    page.get_by_label("Colour answers").check()  # and so shown as it is written, not as Markdown
    send(page, "Tell a story.")
    output, state = page.locator("#chat .output"), page.locator("#chat .state")
    seen = [grows(output)]
    page.reload()
    seen.append(grows(output))
    other = visit.open(relay.url)
    seen.append(grows(other.locator("#chat .output")))
    relay.cut()
    expect(state).to_have_text("Reconnecting")
    relay.connected = True
    expect(state).to_have_text("Writing")
    seen.append(grows(output))
    relay.fall_silent()
    connections = len(visit.sent)
    wait_until(lambda: output.text_content() and "subscribe" in str(visit.sent[connections:]))
    seen.append(grows(output))
    assert server.load() == (1, 0)
    other.get_by_role("button", name="Stop").click()
    for tab in (page, other):
        expect(tab.locator("#chat .state")).to_have_text("Stopped")
        assert tab.locator("#chat .output").text_content() == visit.text()
    assert all(visit.text().startswith(text) for text in seen)
    assert len(visit.keys) == 1
    wait_until(lambda: server.load() == (0, 0), seconds=5)


def test_a_conversation_is_counted_sent_whole_and_regenerated(visit, relay):
    page = visit.open(relay.url)
    set_controls(page, Temperature=0, Max_tokens=12)
    send(page, "Hi")
    expect(page.locator("#chat .output")).to_have_text("Hello! How can I help you today?")
    expect(page.locator("#chat .state")).to_have_text("Done")
    page.get_by_label("Message", exact=True).fill("Name a colour.")
    turns = {
        "Hi": "user",
        "Hello! How can I help you today?": "assistant",
        "Name a colour.": "user",
    }
    messages = [{"role": role, "content": content} for content, role in turns.items()]
    ids = tokenizer_of(SMOL).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expect(page.locator("#chat .count")).to_have_text(f"{len(ids)} / 8,192 tokens")
    page.keyboard.press("Enter")
    expect(page.locator("#chat .state").nth(1)).to_have_text(re.compile("Done|Length"))
    page.get_by_role("button", name="Regenerate").click()
    wait_until(lambda: page.title() and len(visit.keys) == 3)
    expect(page.locator("#chat .state").nth(1)).to_have_text(re.compile("Done|Length"))
    page.get_by_role("button", name="Copy", exact=True).last.click()
    assert page.evaluate("navigator.clipboard.readText()") == visit.text()
    last = json.loads([each for each in visit.sent if "subscribe" in each][-1])
    assert [each["content"] for each in last["payload"]["variables"]["input"]["messages"]] == [
        *turns
    ]


def test_tokens_show_their_alternatives_and_branch_by_keyboard(visit, relay, server):
    page, prompt = visit.open(f"{relay.url}/#completion"), "The capital of France is"
    set_controls(page, Temperature=0, Tokens_to_add=4)
    complete(page, prompt)
    expect(page.locator("#completion .state")).to_have_text("Length limit")
    input = {"prompt": prompt, "temperature": 0, "maxTokens": 2, "logprobs": True, "topLogprobs": 5}
    selection = "choices { tokens { text alternatives { text logprob } } }"
    first, second = server.query("completion", input, selection)["choices"][0]["tokens"]
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    shares = [f"{100 * math.exp(each['logprob']):.1f}%" for each in second["alternatives"]]
    expect(page.locator(".rival span")).to_have_text(shares)
    page.keyboard.press("2")
    branch = prompt + first["text"] + second["alternatives"][1]["text"]
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(branch)


def test_a_character_of_several_tokens_has_their_joint_probability(visit, relay, server):
    page, prompt = visit.open(f"{relay.url}/#completion"), "今天天气很好 😀，我们去"
    set_controls(page, Temperature=0, Tokens_to_add=4)
    complete(page, prompt)
    expect(page.locator("#completion .state")).to_have_text("Length limit")
    page.locator(".token").first.hover()
    character = page.locator(".token").first.text_content()[0]
    input = {"prompt": prompt, "temperature": 0, "maxTokens": 4, "logprobs": True}
    (choice,) = server.query("completion", input, "choices { tokens { bytes logprob } }")["choices"]
    spelled = itertools.accumulate(base64.b64decode(each["bytes"]) for each in choice["tokens"])
    count = [*spelled].index(character.encode()) + 1
    assert count > 1
    share = 100 * math.exp(sum(each["logprob"] for each in choice["tokens"][:count]))
    expect(page.locator(".rival.chosen span")).to_have_text(f"{share:.1f}%")
    expect(page.locator(".rival:enabled").nth(3)).to_be_visible()
    assert "\ufffd" not in page.locator("#rivals").text_content()

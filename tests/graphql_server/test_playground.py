"""The playground and the React example, in Chromium, before the real server."""

import json
import mimetypes
import re
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.rigs.models import SMOL, tokenizer_of
from tests.rigs.server import serve, wait_until
from tests.rigs.web import Relay, chromium, install_packages, program, run

EXAMPLE = Path(__file__).parents[2] / "examples/react-chat"
FIND = "query ($key: ID!) { generation(key: $key) { status choices { text } } }"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> &amp; 🍓'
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


def set_controls(page, **values):
    for label, value in values.items():
        page.get_by_label(label.replace("_", " "), exact=True).fill(str(value))


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def grows(output):
    before = output.text_content()
    return wait_until(lambda: len(now := output.text_content()) > len(before) + 10 and now)


def test_an_answer_survives_a_reload_a_second_tab_a_cut_and_a_silent_link(visit, relay, server):
    page = visit.open(relay.url)
    # Sampled with no seed, so that a second generation would have another text.
    set_controls(page, Temperature=1.5, Max_tokens=8000, Min_tokens=8000)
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


def test_a_stop_pressed_while_offline_arrives_later(visit, relay):
    page = visit.open(relay.url)
    set_controls(page, Max_tokens=8000, Min_tokens=8000)
    send(page, "Hi")
    grows(page.locator("#chat .output"))
    relay.cut()
    page.keyboard.press("Escape")
    relay.connected = True
    expect(page.locator("#chat .state")).to_have_text("Stopped")
    assert visit.generation()["status"] == "CANCELLED"


def test_a_conversation_is_counted_sent_whole_and_regenerated(visit, relay):
    page = visit.open(relay.url)
    set_controls(page, Temperature=0, Max_tokens=12)
    send(page, "Hi")
    expect(page.locator("#chat .output")).to_have_text("Hello! How can I help you today?")
    expect(page.locator("#chat .state")).to_have_text("Done")
    page.get_by_label("Message").fill("Name a colour.")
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
    assert page.locator("#chat .output").all_text_contents()[1:] == [visit.text()]
    last = json.loads([each for each in visit.sent if "subscribe" in each][-1])
    assert [each["content"] for each in last["payload"]["variables"]["input"]["messages"]] == [
        *turns
    ]


def test_markup_stays_text_wherever_it_is_shown(visit, relay):
    def force(route):
        """The real model writes it, since each request is told to."""

        def onward(message):
            message = json.loads(message)
            if message["type"] == "subscribe":
                forced = tokenizer_of(SMOL).encode(MARKUP)
                message["payload"]["variables"]["input"]["forcedOutputTokens"] = forced
            server.send(json.dumps(message))

        server = route.connect_to_server()
        route.on_message(onward)

    visit.context.route_web_socket("**/graphql", force)
    page = visit.open(relay.url)
    send(page, MARKUP)
    expect(page.locator("#chat .output")).to_have_text(MARKUP)
    expect(page.locator(".question")).to_have_text(MARKUP)
    page.get_by_role("tab", name="Completion").click()
    page.get_by_role("button", name="Complete").click()
    expect(page.locator("#completion .output")).to_have_text(MARKUP)
    page.locator(".token").first.hover()
    expect(page.locator(".rival.chosen code")).to_have_text("<")
    page.get_by_role("tab", name="GraphQL").click()
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".folded")).to_have_text(MARKUP)
    assert page.locator("body script, img[src=x]").count() == 0
    assert page.title() == "torchberry playground"


def test_tokens_show_their_alternatives_and_branch_by_keyboard(visit, relay, server):
    page, prompt = visit.open(f"{relay.url}/#completion"), "The capital of France is"
    set_controls(page, Temperature=0, Max_tokens=4)
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#completion .state")).to_have_text("Length limit")
    input = {"prompt": prompt, "temperature": 0, "maxTokens": 2, "logprobs": True, "topLogprobs": 5}
    selection = "choices { tokens { text alternatives { text logprob } } }"
    first, second = server.query("completion", input, selection)["choices"][0]["tokens"]
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    shares = [f"{100 * 2.718281828 ** each['logprob']:.1f}%" for each in second["alternatives"]]
    expect(page.locator(".rival span")).to_have_text(shares)
    page.keyboard.press("2")
    branch = prompt + first["text"] + second["alternatives"][1]["text"]
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(branch)


def test_the_request_can_be_edited_run_and_copied(visit, relay):
    page = visit.open(relay.url)
    set_controls(page, Max_tokens=2)
    page.get_by_label("Message").fill("It's $HOME `a`")
    page.get_by_role("tab", name="GraphQL").click()
    expect(page.get_by_label("Variables")).to_have_value(re.compile("HOME"))
    page.get_by_label("Copy as curl").click()
    expect(page.locator(".copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert program("curl")
    options = {"capture_output": True, "text": True, "timeout": 60}
    assert (
        "event: complete" in subprocess.run(f"no_proxy='*' {command}", shell=True, **options).stdout
    )
    page.get_by_label("Query", exact=True).fill("{ models { contextLength } }")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".result .code")).to_contain_text('"contextLength": 8192')
    page.get_by_label("Query", exact=True).fill("{ nothing }")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".result .code")).to_contain_text("BAD_USER_INPUT")


def test_it_fits_a_phone_and_loads_nothing_from_elsewhere(browser, relay):
    phone = {"viewport": {"width": 340, "height": 640}, "has_touch": True, "is_mobile": True}
    with browser.new_context(**phone) as context:
        page, urls = context.new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{relay.url}/graphql")
        page.get_by_role("button", name="Controls and GraphQL").tap()
        set_controls(page, Max_tokens=3)
        page.get_by_role("button", name="Close").tap()
        page.get_by_text("Why is the sky blue?").tap()
        expect(page.get_by_role("button", name="Regenerate")).to_be_in_viewport(ratio=1)
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert all(url.startswith(relay.url) for url in urls)


def test_it_asks_for_a_key_until_it_gets_the_right_one(browser, tiny_folder, tmp_path):
    key = "k" * 32
    with serve(tmp_path, tiny_folder, "--api-key", key) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url.replace("graphql", "#completion"))
        for attempt in ("wrong", f" Bearer {key} "):
            with page.expect_response("**/graphql"):
                page.get_by_label("API key or token").fill(attempt)
                page.keyboard.press("Enter")
        expect(page.get_by_label("Model")).to_have_value("tiny")
        page.reload()
        set_controls(page, Max_tokens=2, Min_tokens=2)
        page.get_by_role("button", name="Complete").click()
        expect(page.locator("#completion .state")).to_have_text("Length limit")
        expect(page.locator("#completion .count")).to_contain_text("tokens")
        assert key not in page.evaluate("JSON.stringify(localStorage)") + page.content()


def test_the_react_example_builds_streams_survives_a_reload_and_stops(visit, relay, monkeypatch):
    origin = "http://localhost:5173"  # the server allows it; the browser is given its files
    install_packages(EXAMPLE)
    monkeypatch.setenv("VITE_TORCHBERRY_URL", f"{relay.url.replace('http', 'ws')}/graphql")
    run(EXAMPLE, "npm", "run", "build")

    def serve_file(route):
        name = route.request.url.removeprefix(f"{origin}/") or "index.html"
        file = EXAMPLE / "dist" / name
        endless = file.read_text().replace("maxTokens: 500", "minTokens: 8000")
        route.fulfill(body=endless, content_type=mimetypes.guess_type(file)[0])

    visit.context.route(re.compile(f"{origin}/(assets/.*)?$"), serve_file)
    visit.context.grant_permissions(["local-network-access"])
    page = visit.open(origin)
    send(page, "Tell a story.")
    seen = grows(page.locator(".ASSISTANT"))
    page.reload()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert page.locator(".ASSISTANT").text_content() == visit.text()
    assert visit.text().startswith(seen)
    assert visit.generation()["status"] == "CANCELLED"
    assert len(visit.keys) == 1

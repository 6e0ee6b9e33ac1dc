"""The playground and the React chat in browsers, before models whose tokens the tests write."""

import functools
import http.server
import io
import json
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.rigs.app import app_of
from tests.rigs.firefox import ENTER, TAB, firefox
from tests.rigs.puppet import puppet_site, token
from tests.rigs.server import wait_until
from tests.rigs.web import (
    Relay,
    chromium,
    complete,
    install_packages,
    program,
    run,
    send,
    set_controls,
)
from torchberry.api.errors import ErrorCode, bad_input, error
from torchberry.api.events import CallPart, Ended, FinishReason, Sampled

ROOT = Path(__file__).parents[2]
EXAMPLE, CLIENTS = ROOT / "examples/react-chat", ROOT / "tests/graphql_server/clients"
APP = app_of((ROOT / "examples/react-app/app.graphql").read_text().replace(": 800", ": 80"))
KEY = "k" * 32
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> &amp; 🍓'
CODE = "def half(n):\n    return n * 0.5  # *not* <b>"
MARKDOWN = f"""## Halving
It is **quite _easy_**, with `n * 2` and [a guide](https://example.com/a_(b)).

1. One
   - Inner
2. Two

```python
{CODE}
```

| n | half |
|---|---|
| 4 | 2 |

> 2 * 3 * 4 in snake_case_name"""
PHONE = {"viewport": {"width": 360, "height": 680}, "has_touch": True, "is_mobile": True}
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def origins():
    return []


@pytest.fixture
def puppet(origins):
    with puppet_site(origins=origins, app_schema=lambda: APP.executable) as puppet:
        yield puppet


@pytest.fixture
def relay(puppet):
    with Relay(puppet.port) as relay:
        yield relay


@pytest.fixture
def visit(browser, relay):
    """Opens tabs of one profile. None of them may throw."""
    contexts, faults = [], []

    def open_tab(path="", **options):
        if not contexts:
            contexts.append(browser.new_context(**options))
        page = contexts[0].new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda fault: faults.append(fault.stack or fault.message))
        page.goto(path if "://" in path else f"{relay.url}/{path}")
        return page

    yield open_tab
    contexts[0].close()
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def show(page, tab):
    page.get_by_role("tab", name=tab).click()


def copied(page, name):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(page, name)
    expect(page.get_by_role("button", name=name, exact=True).last).to_contain_class("copied")
    return page.evaluate("navigator.clipboard.readText()")


def has_ended(page, state="Done"):
    expect(page.locator("main section:visible .state:not(:empty)").last).to_have_text(state)


def converse(page, puppet, question, *reply, end="STOP", state="Done"):
    send(page, question)
    asked = puppet.next()
    asked.finish(*reply, end=end)
    expect(page.locator("#chat .output").last).not_to_be_empty()
    has_ended(page, state)
    return asked


def give_key(page, key=KEY):
    page.get_by_label("API key or token").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model")).to_have_value("first")


def test_markdown_streams_through_a_reload_and_stops(visit, puppet):
    page = visit()
    send(page, MARKUP)
    asked = puppet.next()
    asked.write(MARKDOWN[:150])
    expect(page.locator(".output h3")).to_have_text("Halving")
    page.reload()
    asked.write(MARKDOWN[150:], f"\n\n{MARKUP} [x](javascript:alert(1)) ![y](http://a.invalid/y)")
    expect(page.locator(".output > p").last).to_contain_text(f"{MARKUP} [x](javascript:alert(1))")
    shown = {
        "strong em": "easy",
        "p code": "n * 2",
        "a[href='https://example.com/a_(b)']": "a guide",
        "ol > li ul li": "Inner",
        "tbody td:last-child": "2",
        "blockquote p:not(:has(*))": "2 * 3 * 4 in snake_case_name",
    }
    for selector, text in shown.items():
        expect(page.locator(f".output {selector}")).to_have_text(text)
    assert page.locator(".output pre").text_content() == CODE
    expect(page.locator(".question")).to_have_text(MARKUP)
    assert page.locator("main script, .turns img").count() == 0
    press(page, "Stop")
    has_ended(page, "Stopped")
    assert (len(puppet.asked), asked.generation.status.name) == (1, "CANCELLED")


def test_a_starter_has_no_limit_and_a_cut_answer_is_continued_and_its_code_copied(visit, puppet):
    page = visit()
    page.get_by_text("Write a Python function").click()
    asked = puppet.next()
    assert asked.request.controls.max_tokens is None
    asked.finish(f"```py\n{CODE[:9]}", end="LENGTH")
    press(page, "Continue")
    asked = puppet.next()
    assert asked.request.continue_final_message and asked.texts[1] == f"```py\n{CODE[:9]}"
    asked.finish(f"{CODE[9:]}\n```")
    has_ended(page)
    assert copied(page, "Copy code") == CODE


def test_a_tab_with_no_key_or_another_harms_no_other_and_recovers(visit, puppet):
    puppet.callers = {f"Bearer {KEY}": "one", "Bearer other": "other"}
    page = visit()
    give_key(page, f" Bearer {KEY} ")
    send(page, "Hi")
    asked = puppet.next()
    asked.write("One ", "two ")
    expect(page.locator("#chat .output")).to_have_text("One two")
    other, third = visit(), visit()
    give_key(third, "other")
    has_ended(third, "Failed")
    expect(other.get_by_role("dialog")).to_be_visible()
    wait_until(lambda: other.keyboard.press("Escape") or other.get_by_text("Failed").count())
    asked.write("three")
    page.reload()
    expect(page.locator("#chat .output")).to_have_text("One two three")
    has_ended(page, "Writing")
    press(other, "Key")
    give_key(other)
    has_ended(other, "Writing")
    expect(other.locator("#notice")).to_be_hidden()
    asked.finish(".")
    for tab in (page, other, third):
        expect(tab.locator("#chat .output")).to_have_text("One two three.")
        has_ended(tab)
    assert KEY not in page.evaluate("JSON.stringify(localStorage)") + page.content()


def test_conversations_edits_and_replaced_answers_are_kept(visit, puppet):
    page = visit()
    converse(page, puppet, "One?", "First")
    page.get_by_label("Message", exact=True).fill("Two?")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    puppet.next().finish("Second")
    outputs = page.locator("#chat .output")
    expect(outputs).to_have_text(["First", "Second"])

    puppet.refusal = error(ErrorCode.OVERLOADED, "The queue is full.")
    press(page, "Regenerate")
    expect(page.get_by_text("The queue is full.")).to_be_visible()
    press(page, "Earlier version")
    expect(outputs).to_have_text(["First", "Second"])

    puppet.refusal = None
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").first.fill("Uno?")
    page.reload()
    press(page, "Resend")
    asked = puppet.next()
    asked.finish("Primero")
    assert asked.texts == ["Uno?"]
    expect(outputs).to_have_text(["Primero"])
    press(page, "Earlier version")

    press(page, "New chat")
    converse(page, puppet, "Other?", "Other")
    press(page, "Delete")
    press(page, "Undo")
    page.reload()
    expect(outputs).to_have_text(["Other"])
    page.get_by_label("Kept conversations").select_option(label="One?")
    expect(outputs).to_have_text(["First", "Second"])


def test_a_full_context_is_said_plainly_and_has_a_way_on(visit, puppet):
    page = visit()
    set_controls(page, Max_tokens=256)
    converse(page, puppet, "a" * 400, "b" * 400)
    assert converse(page, puppet, "c", "d" * 150).request.controls.max_tokens is None
    send(page, "e" * 100)
    expect(page.locator("#chat .error").last).to_contain_text("This conversation leaves no room")
    press(page, "Forget the older half and go on")
    assert puppet.next().texts == ["c", "d" * 150, "e" * 100]
    expect(page.locator(".forgotten .question")).to_have_text("a" * 400)


def test_reasoning_tool_calls_and_pictures_go_both_ways(visit, puppet):
    page, file = visit(), io.BytesIO()
    Image.new("RGB", (2560, 640), "red").save(file, "PNG")
    page.get_by_label("Model").select_option("second")
    expect(page.get_by_role("button", name="Add a picture")).to_be_visible()
    set_controls(page, Tools='{"type": "function", "function": {"name": "weather"}}')
    files = [("red.png", file.getvalue()), ("notes.png", b"text")]
    page.locator("[type=file]").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files]
    )
    expect(page.get_by_text("notes.png is no picture")).to_be_visible()
    send(page, "Where?")
    asked = puppet.next()
    (sent,) = (Image.open(io.BytesIO(each.data)) for each in asked.request.messages[0].pictures)
    assert sent.size == (1280, 320) and sent.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)
    asked.write("", reasoning="It is Oslo.")
    expect(page.get_by_text("It is Oslo.")).to_be_visible()
    asked.write("", calls=[CallPart(0, "weather", '{"city":')])
    asked.finish("", calls=[CallPart(0, None, '"Oslo"}')], end="TOOL_CALLS")
    page.get_by_label("Result of weather").fill("Rain")
    expect(page.locator(".calls pre")).to_have_text('{"city":"Oslo"}')
    press(page, "Send results")
    _, called, result = puppet.next().request.messages
    assert (called.reasoning, result.content) == ("It is Oslo.", "Rain")
    assert result.tool_call_id == asked.generation.choices[0].call_ids[0]
    assert page.locator(".asked img").evaluate("picture => picture.naturalWidth") == 1280


def test_a_character_is_one_token_whose_rivals_are_picked_with_nothing_lost(visit, puppet):
    page = visit("#completion")
    complete(page, "去")
    asked = puppet.next()  # 今 is e4 bb 8a, 他 is e4 bb 96, and 公 is e5 85 ac
    asked.apply(
        Sampled(0, token(b"\xe4\xbb", 0.1, xe585=0.4), ""),
        Sampled(0, token(b"\x8a", 0.76, x96=0.2), "今", FinishReason.LENGTH),
        Ended(),
    )
    has_ended(page, "Length limit")
    page.get_by_label("Prompt", exact=True).fill("An unsent prompt")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    rest = puppet.next()
    assert rest.request.tokens == [*"去".encode(), 0xE585]
    rest.apply(Sampled(0, token(b"\xac", 0.5), "", FinishReason.LENGTH), Ended())
    expect(page.locator(".rival")).to_have_text(["公20.0%", "今7.6%", "他2.0%"])
    page.keyboard.press("1")
    asked = puppet.next()
    asked.finish("园")
    assert asked.request.prompt == "去公"
    expect(page.locator("#completion .output")).to_have_text("园")
    expect(page.locator("#completion .output")).to_be_focused()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("An unsent prompt")
    page.get_by_label("Model").select_option("second")
    press(page, "Earlier run")
    expect(page.locator(".choice")).to_have_text(re.compile("^first .*去今$"))


def test_what_the_first_release_kept_in_the_browser_opens(visit, puppet):
    tokens = [
        {"text": " é", "shown": " é", "logprob": -1, "alternatives": [{"text": "a", "logprob": -2}]}
    ]
    answer = {"key": "k", "text": " é", "tokens": tokens, "tokenCount": 1, "finishReason": "STOP"}
    kept = {
        "chat": {"turns": [{"question": "Before?", "answer": answer}]},
        "completion": {"prompt": "Caf", "answer": answer},
        "settings": {"temperature": 0.25, "beams": 1, "format": "regex", "formatText": "a+"},
    }
    page = visit("health")
    for name, value in kept.items():
        stored = [f"torchberry.{name}", json.dumps({"format": 1, "value": value})]
        page.evaluate("(pair) => localStorage.setItem(...pair)", stored)
    page = visit()
    send(page, "After?")
    asked = puppet.next().request
    assert [each.content for each in asked.messages] == ["Before?", " é", "After?"]
    assert (asked.controls.temperature, asked.controls.response_format.regex) == (0.25, "a+")
    expect(visit("#completion").locator(".choice")).to_contain_text("é")


def test_choices_and_beams_stand_side_by_side_with_their_scores(visit, puppet):
    page = visit("#completion")
    set_controls(page, Choices=2)
    complete(page, "Go")
    asked = puppet.next()
    asked.write(" left", index=0, end="STOP")
    asked.finish(" far", " right", index=1)
    expect(page.locator(".choice .caption span")).to_have_text(
        ["first · logprob -0.69", "first · logprob -1.39"]
    )
    left, right = (each.bounding_box() for each in page.locator(".choice").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    set_controls(page, Beams=3)
    press(page, "Complete")
    asked = puppet.next()
    assert (asked.request.controls.beams.width, asked.request.controls.n) == (3, 3)
    asked.write(" up", end="STOP", score=-0.25)
    asked.finish(" down", index=1, score=-2.5)
    expect(page.locator(".choice")).to_have_text(
        ["Beam 1first · score -0.25Go up", "Beam 2first · score -2.50Go down"]
    )


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desktop", "phone"])
def test_a_long_prompts_answer_or_error_is_in_view(visit, puppet, options):
    page = visit("#completion", **options)
    complete(page, "word\n" * 160)
    puppet.next().finish("END")
    expect(page.locator(".token")).to_be_in_viewport()
    complete(page, "word\n" * 300)
    expect(page.get_by_text("This prompt leaves no room")).to_be_in_viewport(ratio=1)
    expect(page.locator(".token")).to_have_text("END")


def test_a_control_takes_what_was_typed_or_says_what_is_wrong(visit, puppet):
    page = visit("#completion")
    page.get_by_label("The answer is").select_option("regex")
    set_controls(page, **{"Temperature": "0,5", "Top-k": "1,000", "Its form": " [a-z]+"})
    complete(page, "Go")
    asked = puppet.next()
    asked.finish(" on")
    controls = asked.request.controls
    assert (controls.temperature, controls.top_k) == (0.5, 1000)
    assert controls.response_format.regex == " [a-z]+"
    page.locator(".token").hover()
    expect(page.locator(".rival")).to_have_count(2)
    expect(page.locator(".rival:enabled")).to_have_count(0)  # a format cannot start in its middle

    page.get_by_label("The answer is").select_option("jsonSchema")
    wrong = {"Top-p": "5", "Seed": "abc", "Its form": '{"type": '}
    set_controls(page, **wrong)
    for label, words in zip(wrong, ["from 0 to 1", "whole number", "not JSON"], strict=True):
        press(page, "Complete")
        field = page.get_by_label(label, exact=True)
        expect(field).to_be_focused()
        expect(field).to_have_accessible_description(re.compile(words))
        field.fill("")
    puppet.refusal = bad_input("response_format", "There is no such type.")
    press(page, "Complete")
    expect(field).to_have_accessible_description("There is no such type.")
    expect(page.locator(".token")).to_have_text(" on")
    press(page, "Reset all")
    press(page, "Undo")
    expect(page.get_by_label("Temperature", exact=True)).to_have_value("0,5")


def test_a_double_click_acts_once_and_a_lost_server_shows(visit, puppet, relay):
    page = visit()
    for question in ("One", "Two"):
        page.get_by_label("Message", exact=True).fill(question)
        page.get_by_role("button", name="Send").dblclick()
        asked = puppet.next()
        asked.write("Some")
        has_ended(page, "Writing")
        if question == "One":
            page.get_by_label("Message", exact=True).fill("Not yet")
            page.get_by_role("button", name="Stop").dblclick(delay=150)
            has_ended(page, "Stopped")
    assert asked.texts == ["One", "Some", "Two"]
    relay.cut()
    expect(page.locator("#light")).to_have_accessible_name("Not ready")
    press(page, "Stop")
    has_ended(page, "Stopped")
    relay.connected = True
    expect(page.locator("#light")).to_have_accessible_name("Ready")
    wait_until(lambda: page.title() and asked.generation.status.name == "CANCELLED", seconds=20)
    relay.cut()  # with nothing being written
    expect(page.locator("#notice")).to_have_text("The server cannot be reached.")


def test_the_panel_suggests_keeps_edits_and_shows_each_choice_and_event(visit, puppet):
    page = visit("#completion")
    show(page, "GraphQL")
    query, variables = page.get_by_label("Query", exact=True), page.get_by_label("Variables")
    variables.fill('{"input": {"n": 3, ')
    page.keyboard.type("promp")
    page.get_by_role("option", name="prompt String").click()
    page.keyboard.type('"Go"}}')
    page.reload()
    show(page, "GraphQL")
    press(page, "Run")
    asked = puppet.next()
    for index, text in enumerate(["a", "b", "c"]):
        asked.write(text, index=index, end="STOP")
    asked.apply(Ended())
    expect(page.locator(".folded p")).to_have_text(["a", "b", "c"])
    page.locator(".events summary").nth(1).click()
    expect(page.locator(".events [open] pre")).to_contain_text('"delta": "b"')

    query.fill('query { chat(input: {messages: [{content: "} (", role: ')
    page.keyboard.press("Control+Space")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_text(
        ["SYSTEM", "USER", "ASSISTANT", "TOOL"]
    )
    query.fill("{ health { ready } all: models { ")
    page.keyboard.type("cont")
    page.keyboard.press("Enter")
    page.keyboard.type("}}")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".latest")).to_contain_text('"contextLength": 1000')
    press(page, "Discard edits")
    press(page, "Undo")
    expect(query).to_have_value(re.compile("all: models"))

    show(page, "Schema")
    press(page, "[Model!]!")
    expect(page.locator("#schema")).to_contain_text("It serves requests that name no model.")
    page.get_by_label("Search the schema").fill("lengthpen")
    expect(page.locator(".member > code")).to_have_text("BeamsInput.lengthPenalty: Float")


def test_copied_programs_run_unchanged(visit, puppet, tmp_path):
    puppet.callers, text = {f"Bearer {KEY}": "one"}, "It's $HOME `a` ${b} \\n %s 🍓"
    puppet.answer = lambda asked: asked.finish("Yes")
    page = visit()
    give_key(page)
    page.get_by_label("Message", exact=True).fill(text)
    show(page, "GraphQL")
    expect(page.get_by_label("Variables")).to_have_value(re.compile("HOME"))
    environment = os.environ | {"API_KEY": KEY, "no_proxy": "*"}
    assert program("curl")
    for name, file, runner in [("JS", "a.js", program("node")), ("curl", "a.sh", "sh")]:
        (tmp_path / file).write_text(source := copied(page, f"Copy as {name}"))
        printed = subprocess.check_output([runner, file], cwd=tmp_path, env=environment, timeout=60)
        assert b'"delta":"Yes"' in printed and KEY not in source
        assert puppet.next().texts == [text]


def test_an_apps_form_fills_in_as_it_is_written(visit, puppet):
    page = visit()
    show(page, "App")
    recipe, chat = (page.get_by_role("form", name=name) for name in ("recipe", "help"))
    recipe.get_by_role("button", name="Run").click()
    expect(recipe.get_by_label("dish")).to_have_accessible_description("Fill this in.")
    recipe.get_by_label("dish").fill("toast")
    recipe.get_by_role("button", name="Run").click()
    asked = puppet.next()
    assert "Write a recipe for toast." in asked.texts[1]
    asked.write('{"title": "Fine to')
    expect(recipe.locator("dd").first).to_have_text("Fine to")
    page.reload()
    asked.write('ast", "summary": "It')
    expect(recipe.locator("dd").first).to_have_text("Fine toast")
    recipe.get_by_role("button", name="Stop").click()
    expect(recipe.locator(".state")).to_have_text("Stopped")
    chat.get_by_label("content").fill("Salt?")
    chat.get_by_role("button", name="Run").click()
    asked = puppet.next()
    asked.finish("A **pinch**.")
    expect(chat.locator("strong")).to_have_text("pinch")
    assert asked.texts[1:] == ["Salt?"]


@pytest.mark.parametrize(
    ("scheme", "options"), [("light", {}), ("dark", PHONE)], ids=["desktop", "phone"]
)
def test_every_view_is_accessible_fits_and_loads_nothing_from_elsewhere(
    visit, puppet, relay, scheme, options
):
    install_packages(CLIENTS)
    page = visit("graphql", color_scheme=scheme, reduced_motion="reduce", **options)
    page.evaluate((CLIENTS / "node_modules/axe-core/axe.min.js").read_text())

    def check():
        found = page.evaluate("axe.run({ resultTypes: ['violations'], preload: false })")
        serious = [
            each for each in found["violations"] if each["impact"] in ("serious", "critical")
        ]
        assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == []
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]

    page.get_by_text("Why is the sky blue?").click()
    puppet.next().finish(MARKDOWN)
    expect(page.get_by_role("button", name="Regenerate")).to_be_in_viewport()
    check()
    show(page, "App")
    check()
    show(page, "Completion")
    press(page, "Complete")
    puppet.next().finish(" stood", " a", " gull")
    page.locator(".token").first.click()
    check()
    if options:
        press(page, "Controls and GraphQL")
        check()
    for tab in ("GraphQL", "Schema"):
        show(page, tab)
        check()
    loaded = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    assert loaded and all(url.startswith(relay.url) for url in loaded)


def test_the_main_flows_work_in_firefox(puppet, relay, tmp_path):
    with firefox(tmp_path) as page:
        page.open(relay.url)
        page.click("#chat .composer textarea")
        page.type(f"Hi{TAB}{ENTER}")
        asked = puppet.next()
        asked.write(MARKDOWN[:150])
        page.shows(".output h3", "Halving")
        page.reload()
        asked.write(MARKDOWN[150:])
        page.shows(".output pre", CODE)
        page.click("#chat [name=go]")
        page.shows("#chat .state", "Stopped")
        assert (asked.texts, asked.generation.status.name) == (["Hi"], "CANCELLED")

        page.click("[aria-controls=completion]")
        page.click("#completion [name=go]")
        puppet.next().finish(" a", " gull")
        page.shows("#completion .state", "Done")
        page.type(TAB)
        page.shows(".rival", "·a50.0%", "!25.0%")
        page.type("2")
        asked = puppet.next()
        asked.finish(" No")
        assert asked.request.prompt.endswith("step!")
        page.shows(".token", " No")

        page.click("[aria-controls=request]")
        page.click("#request [name=go]")
        puppet.next().finish(" Run")
        page.shows(".folded p", " Run")

        page.click("[aria-controls=app]")
        page.click("[aria-label=recipe] textarea")
        page.type(f"toast{TAB}{ENTER}")
        puppet.next().write('{"title": "Fine to')
        page.shows("dd:first-of-type > span", "Fine to")
        assert page.faults == []


def test_the_react_chat_names_each_failure_keeps_its_question_and_goes_on(
    origins, visit, puppet, relay, monkeypatch
):
    install_packages(EXAMPLE)
    monkeypatch.setenv("VITE_TORCHBERRY_URL", f"{relay.url}/graphql")
    run(EXAMPLE, "npm", "run", "build")
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=EXAMPLE / "dist")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as host:
        threading.Thread(target=host.serve_forever, args=[0.05], daemon=True).start()
        page = visit(origin := f"http://127.0.0.1:{host.server_port}")
        send(page, "a" * 500)
        expect(page.get_by_role("alert")).to_contain_text(f"--allow-origin {origin}")
        origins.append(origin)
        puppet.refusal = error(ErrorCode.OVERLOADED, "The queue is full.")
        press(page, "Try again")
        expect(page.get_by_role("alert")).to_contain_text("The queue is full.")
        expect(page.locator(".USER")).to_have_text("a" * 500)
        puppet.refusal = None
        press(page, "Try again")
        asked = puppet.next()
        asked.write("b" * 400)
        page.locator(".ASSISTANT").wait_for()
        page.reload()
        asked.write("c")
        expect(page.locator(".ASSISTANT")).to_have_text("b" * 400 + "c")
        press(page, "Stop")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        assert asked.generation.status.name == "CANCELLED"
        send(page, "d" * 200)
        press(page, "Forget the older half")
        assert puppet.next().texts == ["d" * 200]
        host.shutdown()

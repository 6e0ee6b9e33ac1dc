"""The playground's GraphQL and Schema tabs."""

import os
import re
import subprocess

from playwright.sync_api import expect

from tests.rigs.pages import KEY, copied, give_key, press, show
from tests.rigs.web import (
    program,
)
from torchberry.api.events import Ended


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

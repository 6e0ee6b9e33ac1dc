"""The React example in a browser."""

import functools
import http.server
import threading

from playwright.sync_api import expect

from tests.rigs.pages import (
    EXAMPLE,
    press,
)
from tests.rigs.web import (
    install_packages,
    run,
    send,
)
from torchberry.api.errors import ErrorCode, error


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

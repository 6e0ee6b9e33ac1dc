"""The client package as a user gets it: packed, installed, and run as the manual prints it."""

import re
import runpy
from pathlib import Path

from tests.rigs.puppet import puppet_site
from tests.rigs.web import run

ROOT = Path(__file__).parents[2]


def test_its_types_are_those_of_the_schema():
    declarations = runpy.run_path(ROOT / "client/write_types.py")["declarations"]()
    assert (ROOT / "client/src/schema.d.ts").read_text() == declarations, "Run `make stubs`."


def test_it_installs_from_its_tarball_and_runs_the_guides_program(tmp_path):
    tarball = run(tmp_path, "npm", "pack", ROOT / "client", "--silent").strip()
    (tmp_path / "package.json").write_text("{}")
    run(tmp_path, "npm", "install", "--no-audit", "--no-fund", f"./{tarball}", "ws@8")
    guide = (ROOT / "docs/frontend.md").read_text()
    program = re.search(r"## Without React\n.*?```js\n(.*?)```", guide, re.DOTALL)[1]
    with puppet_site() as puppet:
        puppet.answer = lambda asked: asked.finish("Çà ", "et là 🍓")
        script = program.replace(":8000", f":{puppet.port}")
        printed = run(tmp_path, "node", "--input-type=module", "--eval", script)
    assert printed.splitlines()[-1] == "STOP Çà et là 🍓"

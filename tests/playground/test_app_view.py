"""The playground's forms for an app's fields."""

import pytest
from playwright.sync_api import expect

from tests.rigs.app import app_of
from tests.rigs.pages import press, show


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


SHAPES = app_of("""
type Circle { label: String! size: Int! }
type Box { label: String! size: Float! }
union Shape = Circle | Box
type Tree { name: String! children: [Tree!]! @limit(items: 2) }
input Part { count: Int! inner: Part }
type Query {
  shape(part: Part!): Shape
    @generate(prompt: "Draw {{ part.count }} {{ part.inner.count }}.", maxTokens: 80)
  tree(names: [String!]): Tree! @generate(prompt: "Grow {{ names }}.", maxTokens: 80)
}
""")


@pytest.mark.parametrize("app", [SHAPES], ids=["shapes"])
def test_unions_nulls_and_types_that_hold_themselves_have_forms(visit, puppet):
    page = visit("#app")
    shape, tree = (page.get_by_role("form", name=name) for name in ("shape", "tree"))
    shape.get_by_label("count").fill("1,000")
    press(page, "Add to inner")
    page.keyboard.type("7")
    page.keyboard.press("Enter")
    asked = puppet.next()
    assert asked.texts[-1].startswith("Draw 1000 7.")
    asked.finish('{"__typename": "Box", "label": "Tall", "size": 1.5}')
    expect(shape.locator(".value :is(strong, dt, dd)")).to_have_text(
        ["Box", "label", "Tall", "size", "1.5"]
    )
    shape.get_by_role("button", name="Run").click()
    puppet.next().finish("null")
    expect(shape.locator(".value")).to_have_text("The answer is empty.")
    tree.get_by_role("button", name="Run").click()
    puppet.next().finish('{"name": "Oak", "children": [{"name": "Twig"}]}')
    expect(tree.locator("li dd")).to_have_text("Twig")

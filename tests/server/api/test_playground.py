"""The page at GET /, in a real browser."""

import pytest
from playwright.sync_api import expect

from server.api.service import TextModel

MARKDOWN = """## Plan
Use **bold**, *slanted*, `a<b`, snake_case_name, 2 * 3 * 4 and [a link](https://example.com/a_b).
<img src=x onerror="document.title='run'"> [bad](javascript:alert(1)) ![picture](https://example.com/p.png)

3. first
   - inner
4. second

```python
if a < b:
    print("**x**")
```
| A | B |
|---|---|
| 1 | 2 |

> quoted"""


@pytest.fixture
def page(scripted, browser):
    page, errors, requested = browser.new_page(viewport={"width": 800, "height": 600}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requested.append(request.url))
    page.goto(scripted.url)
    expect(page.locator("#model")).to_have_value(scripted.engine.name)
    yield page
    assert not errors
    assert all(url.startswith(scripted.url) for url in requested)


@pytest.fixture
def send(scripted, page):
    def send(question, answer):
        scripted.will_write(answer)
        page.fill("#prompt", question)
        page.press("#prompt", "Enter")
        expect(page.locator("#send")).to_have_text("Send")

    return send


def test_markdown_is_shown_and_html_stays_text(page, send):
    send("<b>Hi</b>", f"<think>Let me <i>see</i>.</think>{MARKDOWN}")
    answer = page.locator(".assistant .body")
    shown = {
        "h2": ["Plan"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p code": ["a<b"],
        "a[href^='https://example.com/']": ["a link", "picture"],
        "ol[start='3'] > li > p": ["first", "second"],
        "ol ul li": ["inner"],
        "pre": ['if a < b:\n    print("**x**")'],
        "td": ["1", "2"],
        "blockquote": ["quoted"],
    }
    assert {selector: answer.locator(selector).all_text_contents() for selector in shown} == shown
    assert (page.locator("#log :is(img, b, i)").count(), answer.locator("a").count()) == (0, 2)
    assert "<img src=x" in answer.inner_text()

    thought = page.get_by_text("Let me <i>see</i>.")
    expect(thought).to_be_hidden()
    page.locator(".assistant summary").click()
    expect(thought).to_be_visible()

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for place, copied in [(".code", shown["pre"][0]), (".assistant .actions", MARKDOWN)]:
        page.locator(place).get_by_text("Copy").click()
        page.locator(place).get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == copied


def test_system_prompt_model_regenerate_and_new_chat(scripted, page, send):
    models = scripted.service.text_models
    models["other"] = TextModel("other", models.base.engine, models.base.chat)
    page.reload()
    page.select_option("#model", "other")
    page.get_by_text("System prompt").click()
    page.fill("#system", "Be brief.")
    with page.expect_request("**/chat/completions") as asked:
        send("One", "First")
    assert asked.value.post_data_json["model"] == "other"
    scripted.will_write("Second")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".assistant:not([aria-busy]) .body")).to_have_text(["Second"])
    send("Two", "Third")
    page.get_by_role("button", name="New chat").click()
    send("Three", "Fourth")
    expect(page.locator("article .body")).to_have_text(["Three", "Fourth"])
    page.select_option("#mode", "completion")
    send("Four", " **as it is**")
    expect(page.locator("article .body").last).to_have_text("**as it is**")
    assert "tokens/s" in page.inner_text("#speed")

    def prompt(*texts):
        roles = ["system", "user", "assistant", "user"]
        return scripted.rendered([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])

    turns = [("One",), ("One",), ("One", "Second", "Two"), ("Three",)]
    assert scripted.prompts == [*(prompt("Be brief.", *each) for each in turns), "<s>Four"]


def test_a_bad_value_gets_a_message_beside_its_field(scripted, page, send):
    for field, wrong, right in [("temperature", "-1", "0.75"), ("tokens", "2.5", "20")]:
        page.fill(f"#{field}", wrong)
        send("Hi", "Hello")
        expect(page.locator(f"label:has(#{field}) .invalid")).to_be_visible()
        page.fill(f"#{field}", right)
    assert scripted.prompts == []
    send("Hi", "Hello")
    expect(page.locator(".assistant .body")).to_have_text("Hello")
    expect(page.locator(".invalid:visible")).to_have_count(0)


def test_failures_are_explained_in_view_and_can_be_tried_again(scripted, page, send):
    send("Long\n" * 60, "Yes")
    page.fill("#tokens", "5000")
    send("Too much", "")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    page.fill("#tokens", "")

    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for fault, said, last in [
        (lambda route: route.abort("connectionrefused"), "cannot be reached", "Too much"),
        (lambda route: route.fulfill(body=half), "connection to the server was lost", "Half"),
    ]:
        page.route("**/chat/completions", fault, times=1)
        page.get_by_role("button", name="Try again").click()
        expect(page.get_by_role("alert")).to_contain_text(said)
        expect(page.locator("article .body").last).to_have_text(last)

    scripted.will_write("Whole")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".assistant .body")).to_have_text(["Yes", "Whole"])
    expect(page.get_by_role("alert")).to_be_hidden()

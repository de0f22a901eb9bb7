"""The page at GET /, in a real browser."""

import re
import time

import pytest
from playwright.sync_api import expect

from server import Engine
from server.api.playground.markdown import to_html
from server.api.service import Service
from tests import models
from tests.server.engine.test_adapters import CONFIGS, save_adapter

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
TOO_LONG = {"messages": [{"role": "user", "content": "x" * 3000}]}
WIDE = """| Measurement | Temperature | Precipitation | Responsibility | International |
|---|--:|---|---|---|
| Thermometer | 21 | Considerable | Meteorologist | Standardised |

שלום, זהו Python בעברית!"""


@pytest.fixture
def page(scripted, browser):
    page, errors, requested = browser.new_page(viewport={"width": 800, "height": 600}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.goto(scripted.url)
    expect(page.locator("#model")).to_have_value(scripted.engine.name)
    yield page
    assert not errors
    assert all(url.startswith(scripted.url) for url in requested)
    page.close()


@pytest.fixture
def send(scripted, page):
    def send(question, answer):
        scripted.will_write(answer)
        page.fill("#prompt", question)
        page.press("#prompt", "Enter")
        expect(page.locator("#send")).to_be_enabled()
        if page.input_value("#mode") == "chat":  # Formatting trails the stream, and replaces the answer's elements.
            expect(page.locator(".assistant .plain:not(:empty)")).to_have_count(0)

    return send


def test_markdown_is_shown_and_html_stays_text(page, send):
    send("<b>Hi</b>", f"<think>Let me <i>see</i>.</think>{MARKDOWN}")
    answer = page.locator(".assistant .body")
    expect(answer.locator("blockquote")).to_have_text("quoted")
    shown = {
        "h2": ["Plan"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p code": ["a<b"],
        "a[href^='https://example.com/']": ["a link", "picture"],
        "ol[start='3'] > li:last-child": ["second"],
        "ol ul li": ["inner"],
        "pre": ['if a < b:\n    print("**x**")'],
        "td": ["1", "2"],
        "blockquote p": ["quoted"],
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


def test_system_prompt_regenerate_and_new_chat(scripted, page, send):
    page.get_by_text("System prompt").click()
    page.fill("#system", "Be brief.")
    send("One", "First")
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
    for field, wrong, right in [("temperature", "-1", "0.75"), ("tokens", "2.5", "20"), ("tokens", "9000", "2047")]:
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
    page.route("**/chat/completions", lambda route: route.continue_(post_data=TOO_LONG), times=1)
    send("Too much", "")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)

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


@pytest.mark.parametrize("text", ["2**3 + 4**2", "a*(b+c)*d", "x[0]*y*z", "__init__", "[1]: https://example.com"])
def test_what_only_looks_like_markdown_keeps_its_characters(text):
    assert to_html(f"{text}\n\n**bold** 是**重点**了") == (
        f'<p dir="auto">{text}</p>\n<p dir="auto"><strong>bold</strong> 是<strong>重点</strong>了</p>\n'
    )


def test_a_message_that_was_not_answered_says_so(scripted, page, send):
    page.route("**/chat/completions", lambda route: route.abort("connectionrefused"), times=1)
    send("Lost", "")
    send("Kept", "Yes")
    send("Next", "Fine")
    page.reload()
    expect(page.locator(".user:has(.unanswered:visible) .body")).to_have_text(["Lost"])
    texts = [("user", "Kept"), ("assistant", "Yes"), ("user", "Next")]
    assert scripted.prompts[-1] == scripted.rendered([{"role": role, "content": text} for role, text in texts])


def test_a_reload_keeps_the_chat_its_thinking_and_its_settings(scripted, page, send):
    fields = {"#system": "Be brief.", "#temperature": "0.9", "#tokens": "77", "#prompt": "A draft"}
    send("Hi", "<think>Let me see.</think>**Hello**")
    page.get_by_text("System prompt").click()
    for field, value in fields.items():
        page.fill(field, value)
    page.reload()
    expect(page.locator("article .body")).to_have_text(["Hi", "Hello"])
    assert {field: page.input_value(field) for field in fields} == fields
    page.locator(".assistant summary").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()

    page.fill("#tokens", "4")
    send("More", "<think>It takes long.")
    expect(page.locator(".assistant summary").last).to_be_visible()
    expect(page.locator(".assistant .body").last).to_be_empty()
    assert "Let me see." not in scripted.prompts[-1]
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("article")).to_have_count(0)


def test_only_stop_stops_an_answer_and_it_stays_in_its_place(scripted, page, monkeypatch):
    page.set_viewport_size({"width": 360, "height": 640})
    launch = scripted.engine.loop._runner.launch
    monkeypatch.setattr(scripted.engine.loop._runner, "launch", lambda chunks: time.sleep(0.02) or launch(chunks))
    stop, place = page.locator("#stop"), page.locator("#stop").bounding_box()
    scripted.will_write("word " * 300)
    page.fill("#prompt", "Hi")
    page.dblclick("#send")
    for field in ("#temperature", "#tokens", "#prompt"):
        page.press(field, "Enter")
    expect(page.locator(".assistant[aria-busy] .body")).to_contain_text("word " * 6)
    assert stop.bounding_box() == place
    stop.click()
    expect(page.locator(".assistant:not([aria-busy]) .body")).to_have_text(re.compile(r"^(word\s){6,200}\w*\s*$"))
    assert len(scripted.prompts) == 1


def test_a_phone_shows_tables_and_hebrew_and_has_room_in_landscape(page, send):
    page.set_viewport_size({"width": 360, "height": 640})
    send("שלום Python!", WIDE)
    expect(page.locator("td")).to_have_count(5)
    boxes = """(node, part) => {
        const text = document.createTreeWalker(node, NodeFilter.SHOW_TEXT).nextNode(), range = new Range();
        const start = text.data.indexOf(part ?? text.data);
        range.setStart(text, start), range.setEnd(text, start + (part ?? text.data).length);
        return [...range.getClientRects()].map(each => each.x);
    }"""
    assert {len(cell.evaluate(boxes)) for cell in page.locator("th, td").all()} == {1}  # No word is broken.
    assert page.evaluate("[log, document.documentElement].every(each => each.scrollWidth <= each.clientWidth)")
    for text in (page.locator(".user .body"), page.locator(".assistant p")):
        assert text.evaluate(boxes, "!") < text.evaluate(boxes, "Python") < text.evaluate(boxes, "שלום")

    page.set_viewport_size({"width": 640, "height": 320})
    assert page.locator("#log").bounding_box()["height"] > 160
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)


def test_a_wrong_key_is_called_wrong_until_it_is_right(scripted, serving, browser):
    with serving(scripted.service, "s3crét") as http, browser.new_page() as page:
        page.goto(str(http.base_url))
        page.fill("#key", "wrong€")
        page.fill("#prompt", "Hi")
        page.click("#send")
        expect(page.get_by_role("alert")).to_contain_text("key is wrong")
        expect(page.locator("#keyProblem")).to_be_visible()
        page.fill("#key", "s3crét")
        page.press("#key", "Tab")
        expect(page.locator("#problem:visible, #keyProblem:visible")).to_have_count(0)
        page.reload()
        scripted.will_write("Hello")
        page.get_by_role("button", name="Send again").click()
        expect(page.locator("article:not(.failed) .body")).to_have_text(["Hi", "Hello"])


def test_the_header_follows_the_server_and_an_adapter_can_be_chosen(tiny, scripted, serving, browser, tmp_path):
    adapter, service = save_adapter(tiny, tmp_path, **CONFIGS["all"]), Service(is_loaded=True, engine=scripted.engine)
    with (
        Engine(tiny.folder, lora={"mine": adapter.folder}, max_batch=1) as engine,
        serving(service) as http,
        browser.new_page() as page,
    ):
        page.goto(str(http.base_url))
        expect(page.locator("#model")).to_have_value(scripted.engine.name)
        service.engine = engine  # As after a restart.
        del service.chats
        expect(page.locator("#model option")).to_have_text([engine.name, "mine"], timeout=10_000)

        page.select_option("#model", "mine")
        page.reload()
        expect(page.locator("#model")).to_have_value("mine")
        page.select_option("#mode", "completion")
        for field, value in {"#temperature": "0", "#tokens": "5", "#prompt": "The quick"}.items():
            page.fill(field, value)
        page.click("#send")
        tokenizer = models.train_tokenizer()
        expected, base = (tokenizer.decode(each.greedy(tokenizer.encode("The quick"), 5)) for each in (adapter, tiny))
        assert page.locator(".assistant:not([aria-busy]) .body").text_content() == expected != base

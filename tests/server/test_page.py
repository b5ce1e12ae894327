"""The page in Chromium: against a scripted server, whose every byte a test chooses, and against ours."""

import base64
import importlib.resources
import io
import json
import random
import re
import shutil
from contextlib import ExitStack

import pytest
from PIL import Image

from corewise._server.http import Access, Guard, error_body
from corewise._server.http.static import StaticSite
from support.scripted_server import Script, behind_proxy, listening

pytestmark = pytest.mark.outside

STATIC = importlib.resources.files("corewise._server") / "static"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}
SEEING = {"id": "seeing", "features": ["completion", "vision"]}
TOO_LONG = 400, json.dumps({"error": {"message": "Shorten it.", "code": "context_length_exceeded"}})


@pytest.fixture(scope="module")
def playwright():
    return pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def expect(playwright):
    playwright.expect.set_options(timeout=30_000)
    return playwright.expect


@pytest.fixture(scope="module")
def browser(playwright):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need chromium on PATH."
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def visit(browser, script):
    """Opens the page. Any script error, breach of its policy or request for anything else fails the test."""
    faults = []

    def open_page(url=None, keys=(), init="", **device):
        site = StaticSite(script, STATIC)
        guarded = behind_proxy(Guard(site, Access(keys=keys), open_paths=site.paths), "/llm")
        base = url or stack.enter_context(listening(guarded)) + "/llm"
        expected = {base + path for path in (*site.paths, "/v1/models", "/v1/chat/completions")}
        context = stack.enter_context(browser.new_context(**device))
        context.add_init_script(init)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on(
            "console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line)
        )
        context.on("request", lambda request: request.url in expected or faults.append(request.url))
        return new_tab(context, f"{base}/")

    with ExitStack() as stack:
        yield open_page
    assert faults == []


def new_tab(context, url):
    page = context.new_page()
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(url)
    message(page).wait_for()
    return page


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def message(page):
    return page.get_by_label("Message", exact=True)


def ask(page, question):
    message(page).fill(question)
    button(page, "Send").click()


@pytest.fixture
def talk(script, expect):
    """Has a chat, from alternating questions and answers."""

    def have(page, *texts):
        for question, answer in zip(texts[::2], texts[1::2], strict=True):
            turns = page.locator(".turn").count()
            script.answer(answer)
            message(page).fill(question)
            message(page).press("Enter")
            expect(page.locator(".turn[aria-busy=false]")).to_have_count(turns + 1)

    return have


def said(page):
    return page.locator(".question, .answer")


def titles(page):
    return page.locator("#chat-list a")


def stored(page, table="records"):
    """What is on disk, once earlier writes have ended."""
    return page.evaluate(
        """async (table) => {
            const result = (asked) => new Promise((done) => (asked.onsuccess = () => done(asked.result)));
            const database = await result(indexedDB.open((await indexedDB.databases())[0].name));
            return result(database.transaction(table).objectStore(table).getAll());
        }""",
        table,
    )


# Sending and stopping


def test_an_answer_streams_with_its_reasoning_apart(visit, script, expect):
    page = visit()
    page.keyboard.type("Two")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("lines")
    page.keyboard.press("Enter")
    script.say(reasoning_content="Hmm.")
    expect(page.get_by_text("Hmm.")).to_be_visible()
    event = ': waiting\r\n\r\ndata: {"choices": [{"delta": {"content": "Café"}}]}\r\n\r\n'.encode()
    middle = event.index("é".encode()) + 1
    script.pending.put(event[:middle])
    expect(page.locator(".ttft")).to_have_text(re.compile(r"[\d.]+ m?s to first token"))
    script.pending.put(event[middle:])
    expect(page.locator(".answer")).to_have_text("Café")
    expect(page.locator(".rate")).to_have_text(re.compile(r"~\d+\.\d tokens/s"))
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    script.finish("length", tokens=7)
    expect(page.locator(".count")).to_have_text("7 generated")
    expect(page.locator(".ending")).to_have_text("Cut off at the token limit")
    expect(page.get_by_role("status")).to_have_text("Café")
    assert script.requests == [
        {
            "model": "<b>scripted",
            "messages": [{"role": "user", "content": "Two\nlines"}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


@pytest.mark.parametrize("how", ["Stop", "Escape"])
def test_stopping_hangs_up_and_keeps_the_text(visit, script, expect, talk, how):
    page = visit()
    ask(page, "One")
    script.say(content="Part")
    expect(page.locator(".answer")).to_have_text("Part")
    page.keyboard.press(how) if how == "Escape" else button(page, how).click()
    assert script.hung_up.wait(30)
    expect(page.locator(".ending")).to_have_text("Stopped")
    expect(message(page)).to_be_focused()
    talk(page, "Two", "Whole")
    assert script.texts == ["One", "Part", "Two"]


def test_a_double_click_on_send_sends_once_and_cancels_nothing(visit, script, expect):
    page = visit()
    message(page).fill("Hi")
    button(page, "Send").dblclick(delay=50)
    button(page, "Send").click()  # and a slower third
    script.answer("Hello")
    expect(said(page)).to_have_text(["Hi", "Hello"])
    expect(page.locator(".count")).to_have_text("1 generated")
    assert len(script.requests) == 1
    assert not script.hung_up.is_set()


def test_the_system_prompt_and_controls_reach_the_request(visit, script, expect):
    page = visit()
    button(page, "Settings").click()
    page.get_by_label("Reasoning effort").select_option("none")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_role("slider", name="Temperature").press("Home")
    values = {"Top-p": "0.5", "Min-p": "0.1", "Repetition penalty": "1.1", "Top-k": "3", "Max tokens": "0"}
    for name, value in (values | {"Seed": "42"}).items():
        page.get_by_role("spinbutton", name=name).fill(value)
    ask(page, "Hi")
    expect(page.get_by_label("Max tokens")).to_be_focused()
    page.get_by_label("Max tokens").fill("8")
    ask(page, "Hi")
    script.finish()
    expect(page.locator(".ending")).to_have_text("The answer is empty")
    (sent,) = script.requests
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
    names = ("temperature", "top_p", "min_p", "repetition_penalty", "top_k", "max_tokens", "seed")
    assert [sent[name] for name in names] == [0, 0.5, 0.1, 1.1, 3, 8, 42]
    assert sent["reasoning_effort"] == "none"


def test_a_key_counts_once_typed_and_lasts_only_as_long_as_the_tab(visit, script, expect, talk):
    page = visit(keys=["secret"])
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    expect(page.locator("#error")).to_have_text("This server needs an API key.")
    key.fill("sécret ✓")
    key.press("Enter")
    expect(page.locator("#error")).to_have_text("That API key was not accepted.")
    key.fill("secret")  # not confirmed
    talk(page, "Hi", "Hello")
    expect(key).to_be_hidden()
    expect(page.locator("#error")).to_be_empty()
    page.reload()
    expect(said(page)).to_have_text(["Hi", "Hello"])
    talk(page, "More", "Yes")
    assert script.texts == ["Hi", "Hello", "More"]

    other = new_tab(page.context, page.url)
    ask(other, "Again")
    expect(other.locator(".cause").last).to_have_text("This server needs an API key.")
    other.get_by_label("API key").fill("secret")
    script.answer("Sure")
    button(other, "Use key").click()
    expect(other.locator(".answer")).to_have_text(["Hello", "Yes", "Sure"])


def test_the_picker_has_only_chat_models_and_each_chat_keeps_its_own(visit, script, expect):
    script.models = [
        {"id": "embedder", "kind": "embedding", "loaded": True},
        {"id": "cold", "kind": "chat", "loaded": False},
        {"id": "warm", "kind": "chat", "loaded": True},
    ]
    page = visit()
    picker = page.get_by_role("combobox", name="Model")
    expect(picker.locator("option")).to_have_text(["cold", "warm"])
    expect(picker).to_have_value("warm")
    picker.select_option("cold")
    ask(page, "Hi")
    expect(page.locator(".waiting")).to_contain_text("Loading cold")
    script.answer("Hello")
    expect(page.locator(".by")).to_have_text("cold")
    assert script.requests[0]["model"] == "cold"
    button(page, "New chat").click()
    picker.select_option("warm")
    titles(page).click()
    expect(picker).to_have_value("cold")


# Failures


def test_a_refused_question_stays_with_the_reason_and_a_retry(visit, script, expect):
    script.refusal = lambda _: (400, json.dumps(error_body(400, "<b>No</b>")))
    page = visit()
    ask(page, "Hi")
    expect(page.locator(".cause")).to_have_text("<b>No</b>")
    script.refusal = lambda _: (502, "<html>nginx</html>")
    button(page, "Retry").click()
    expect(page.locator(".cause")).to_have_text("The server answered 502 Bad Gateway.")
    script.refusal = lambda _: None
    script.answer("Hello")
    button(page, "Retry").click()
    expect(said(page)).to_have_text(["Hi", "Hello"])
    expect(page.locator(".outcome, .versions").filter(visible=True)).to_have_count(0)


@pytest.mark.parametrize("error", [None, "The engine stopped."])
def test_an_answer_cut_by_a_restart_keeps_its_text_and_can_be_retried(visit, script, expect, error):
    page = visit()
    ask(page, "Hi")
    script.say(content="Part")
    if error:
        script.event(error_body(500, error))
    script.pending.put(None)
    expect(page.locator(".cause")).to_contain_text(error or "The connection was lost")
    expect(page.locator(".answer, .ending")).to_have_text(["Part", "Interrupted"])
    script.models = [{"id": "another"}]
    script.answer("Whole")
    button(page, "Retry").click()
    expect(said(page)).to_have_text(["Hi", "Whole"])
    assert (script.texts, script.requests[-1]["model"]) == (["Hi"], "another")


def test_a_cut_answer_can_be_continued(visit, script, expect):
    page = visit()
    script.say(content="One, two")
    script.finish("length")
    ask(page, "Count")
    button(page, "Continue").click()
    script.answer(", three")
    expect(said(page)).to_have_text(["Count", "One, two, three"])
    assert (script.texts, script.requests[-1]["continue_final_message"]) == (["Count", "One, two"], True)


def test_a_full_context_offers_to_leave_out_older_messages(visit, script, expect, talk):
    page = visit()
    talk(page, "Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4", "A4")
    script.refusal = lambda request: len(request["messages"]) > 4 and TOO_LONG
    ask(page, "Hi")
    expect(page.locator(".cause").last).to_have_text("This chat has grown too long for the model.")
    script.answer("Hello")
    button(page, "Leave out older messages").click()
    expect(page.locator(".answer")).to_have_text(["A1", "A2", "A3", "A4", "Hello"])
    assert script.texts == ["Q4", "A4", "Hi"]
    expect(page.locator(".turn").nth(2).get_by_text("no longer sees the messages above")).to_be_visible()

    script.refusal = lambda _: None
    expect(button(page, "Stop")).to_be_hidden()
    talk(page, "Q5", "A5")
    assert script.texts == ["Q4", "A4", "Hi", "Hello", "Q5"]
    button(page, "Include them again").click()
    talk(page, "Q6", "A6")
    assert len(script.texts) == 13


def test_a_context_that_fills_in_mid_answer_offers_a_new_chat(visit, script, expect, talk):
    script.models = [{"id": "small", "max_model_len": 16}]
    page = visit()
    talk(page, "Q1", "A1")
    expect(page.locator("#context")).to_have_text("10 of 16 tokens")
    script.say(content="Part")
    script.finish("length", tokens=7)
    ask(page, "Q2")
    expect(page.locator(".ending").last).to_have_text("Cut off at the end of the context")
    script.answer("Whole")
    button(page, "Ask in a new chat").click()
    expect(said(page)).to_have_text(["Q2", "Whole"])
    expect(titles(page)).to_have_text(["Q2", "Q1"])
    assert script.texts == ["Q2"]


def test_only_a_message_that_is_too_long_by_itself_is_blamed(visit, script, expect, talk):
    page = visit()
    talk(page, "Q1", "A1")
    script.refusal = lambda _: TOO_LONG
    ask(page, "A novel")
    button(page, "Leave out older messages").click()
    expect(page.locator(".cause").last).to_have_text("This message is too long even by itself. Shorten it.")
    expect(page.locator(".left-out")).to_have_count(0)


# Keeping work


def test_a_reload_keeps_the_chat_the_draft_the_settings_and_half_an_answer(visit, script, expect, talk):
    page = visit()
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Seed").fill("7")
    talk(page, "One", "First")
    ask(page, "Two")
    message(page).fill("A draft")
    for piece in ("Ha", "lf"):
        script.say(content=piece)
    expect(page.locator(".answer").last).to_have_text("Half")
    page.reload()
    expect(said(page)).to_have_text(["One", "First", "Two", "Half"])
    expect(page.locator(".ending").last).to_have_text("Interrupted")
    expect(message(page)).to_have_value("A draft")
    assert script.hung_up.wait(30)
    talk(page, "Three", "Third")
    assert script.texts == ["Be brief.", "One", "First", "Two", "Half", "Three"]
    assert script.requests[-1]["seed"] == 7


def test_new_chat_and_restore_defaults_destroy_nothing(visit, script, expect):
    page = visit()
    ask(page, "One")
    message(page).fill("A draft")
    button(page, "New chat").click()
    expect(said(page)).to_have_count(0)
    expect(message(page)).to_have_value("")
    script.answer("Answered meanwhile")
    titles(page).click()
    expect(said(page)).to_have_text(["One", "Answered meanwhile"])
    expect(message(page)).to_have_value("A draft")

    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    button(page, "Restore defaults").dblclick()
    expect(page.get_by_label("System prompt")).to_have_value("")
    button(page, "Undo").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")


def test_edits_and_retries_are_versions_that_keep_their_later_turns(visit, script, expect, talk):
    page = visit()
    talk(page, "One", "First", "Two", "Second")
    button(page, "Edit").first.click()
    page.get_by_label("Edited question").first.fill("Uno")
    page.reload()
    script.answer("Primero")
    button(page, "Ask again").click()
    expect(said(page)).to_have_text(["Uno", "Primero"])
    assert script.texts == ["Uno"]
    script.answer("Otra vez")
    button(page, "Retry").click()
    expect(said(page)).to_have_text(["Uno", "Otra vez"])
    expect(page.locator(".versions")).to_have_text("3 / 3")
    button(page, "Previous version").dblclick()
    expect(said(page)).to_have_text(["One", "First", "Two", "Second"])
    expect(button(page, "Previous version")).to_be_focused()

    message(page).press("ArrowUp")
    expect(page.locator(":focus")).to_have_value("Two")
    page.keyboard.press("Escape")
    talk(page, "Three", "Third")
    assert script.texts == ["One", "First", "Two", "Second", "Three"]


def test_deleting_can_be_undone_and_otherwise_leaves_no_text(visit, script, expect, talk):
    page = visit()
    talk(page, "Secret", "Hidden", "Two", "Second")
    button(page, "Delete").first.dblclick()
    expect(said(page)).to_have_text(["Two", "Second"])
    titles(page).hover()
    button(page, "Delete chat").click()
    expect(titles(page)).to_have_count(0)
    assert stored(page) == []
    page.keyboard.press("Enter")  # Undo has the focus
    expect(said(page)).to_have_text(["Two", "Second"])
    assert not re.search("Secret|Hidden", json.dumps(stored(page)))
    page.keyboard.press("Enter")
    expect(said(page)).to_have_text(["Secret", "Hidden", "Two", "Second"])
    button(page, "Delete").first.click()
    talk(page, "Three", "Third")
    assert script.texts == ["Two", "Second", "Three"]


def test_chats_can_be_searched_renamed_and_downloaded(visit, expect, talk):
    page = visit()
    talk(page, "Fruit?", "A **pear**")
    button(page, "New chat").click()
    talk(page, "Tree?", "An oak")
    page.get_by_label("Search chats").fill("PEAR")
    expect(titles(page)).to_have_text(["Fruit?"])
    titles(page).focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.type("Orchard\n")
    expect(titles(page)).to_have_text(["Orchard"])
    with page.expect_download() as download:
        button(page, "Download chat").click()
    assert download.value.suggested_filename == "Orchard.md"
    text = "# Orchard\n\n## You\n\nFruit?\n\n## <b>scripted\n\nA **pear**\n"
    assert download.value.path().read_text("utf-8") == text


def test_two_tabs_overwrite_nothing_of_each_other(visit, script, expect, talk):
    one = visit()
    two = new_tab(one.context, one.url.partition("#")[0])
    message(two).fill("Draft of two")
    talk(one, "One", "First")
    expect(titles(two)).to_have_text(["One", "Draft of two"])
    titles(two).first.click()
    expect(said(two)).to_have_text(["One", "First"])
    talk(two, "Two", "Second")
    expect(said(one)).to_have_text(["One", "First", "Two", "Second"])
    talk(one, "Three", "Third")
    assert script.texts == ["One", "First", "Two", "Second", "Three"]
    stored(one)
    three = new_tab(one.context, one.url)
    expect(three.locator(".answer")).to_have_text(["First", "Second", "Third"])
    expect(titles(three)).to_have_text(["One", "Draft of two"])

    ask(one, "Four")
    script.say(content="Part")
    expect(two.locator(".answer").last).to_have_text("Part")
    titles(two).first.hover()
    button(two, "Delete chat").first.click()
    assert script.hung_up.wait(30)
    assert [record["draft"] for record in stored(one)] == ["Draft of two"]


def test_with_storage_full_the_page_says_so_and_loses_nothing(visit, script, expect, talk):
    page = visit()
    tools, origin = page.context.new_cdp_session(page), page.evaluate("location.origin")
    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 1})
    talk(page, "One", "First")
    message(page).fill("A draft")
    expect(page.locator("#unsaved")).to_be_visible()
    assert stored(page) == []
    page.reload()
    expect(said(page)).to_have_text(["One", "First"])
    expect(message(page)).to_have_value("A draft")
    expect(page.locator("#unsaved")).to_be_visible()
    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin})
    button(page, "Try saving again").click()
    expect(page.locator("#unsaved")).to_be_hidden()
    expect(said(new_tab(page.context, page.url))).to_have_text(["One", "First"])


def test_deleting_an_old_chat_makes_room_for_what_was_refused(visit, expect):
    page = visit()
    tools, origin = page.context.new_cdp_session(page), page.evaluate("location.origin")
    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 750_000})
    for seed in range(8):  # Chromium estimates its usage, so the chat that is refused varies
        button(page, "New chat").click()
        text = f"Chat {seed} " + base64.b64encode(random.Random(seed).randbytes(220_000)).decode()
        page.evaluate(
            "async draft => (await import('./chats.js')).updateChat(location.hash.slice(1), { draft })",
            text,
        )
        if len(stored(page)) == seed:
            break
    expect(page.locator("#unsaved")).to_be_visible()
    for left in range(seed, 0, -1):
        titles(page).last.hover()
        button(page, "Delete chat").click()
        expect(titles(page)).to_have_count(left)
    expect(page.locator("#unsaved")).to_be_hidden()
    assert [record["draft"] == text for record in stored(page)] == [True]


def test_with_storage_blocked_the_page_still_chats(visit, expect, talk):
    blocked = "{ get() { throw new DOMException('Blocked', 'SecurityError'); } }"
    names = ("indexedDB", "sessionStorage")
    page = visit(init="".join(f"Object.defineProperty(window, '{name}', {blocked});" for name in names))
    talk(page, "One", "First")
    expect(said(page)).to_have_text(["One", "First"])
    expect(page.locator("#unsaved")).to_be_visible()


# Markdown

DOCUMENT = r"""# Title

Some **bold**, *slanted*, ~~struck~~ and `code`, [a link][later] and main.py.

3. Three
   - Nested

4. Four

- [x] Done

| Name | Cost |
|---|--:|
| Tea<br>hot | $5 or $10 |

> Quoted $x^2$ for $HOME/$USER

\[
a
=
\frac{1}{2}
\]

```python
def f():

    return "<b>"
```

---

[later]: https://example.com/
"""


def test_markdown_is_shown_in_full_and_the_same_however_it_streams(visit, expect, talk):
    page = visit()
    talk(page, "Show", DOCUMENT)
    texts = {
        "h1": ["Title"],
        "strong, em, s, p > code": ["bold", "slanted", "struck", "code"],
        "a": ["a link"],
        "ol[start='3'] > li > ul > li": ["Nested"],
        "li:has(:checked)": ["Done"],
        "th": ["Name", "Cost"],
        "td:has(br), td.align-right": ["Teahot", "$5 or $10"],
        "blockquote": ["Quoted x2 for $HOME/$USER"],
        "msup, .display mfrac": ["x2", "12"],
        "pre .hl-keyword, pre .hl-string": ["def", "return", '"<b>"'],
        "hr": [""],
    }
    for selector, expected in texts.items():
        expect(page.locator(".answer").locator(selector)).to_have_text(expected)
    streamed = page.evaluate(
        """async (text) => {
            const { MarkdownView } = await import("./markdown.js");
            return [1, 7, 40].map((step) => {
                const box = document.createElement("div");
                const view = new MarkdownView(box);
                for (let end = 0; end < text.length + step; end += step) view.show(text.slice(0, end), true);
                const whileGrowing = box.textContent;
                view.show(text, false);
                return [whileGrowing, box.innerHTML];
            });
        }""",
        DOCUMENT,
    )
    answer = page.locator(".answer")
    assert streamed == [[answer.text_content().replace("a link", "[a link][later]"), answer.inner_html()]] * 3


def test_model_text_is_never_html_and_fetches_nothing(visit, script, expect):
    markup = '<img src="x.png" onerror="alert(1)"><script>alert(1)</script>'
    answer = "\n\n".join([
        markup,
        "![pixel](https://example.com/p.png) ![own](x.png) ![inline](data:image/png;base64,AAAA)",
        "[a](javascript:alert(1)) [b](v1/models) [c](//example.com) <javascript:alert(1)> [d]()",
        r"$\href{x.png}{a}$ $\includegraphics{x.png}$ $\style{background:url(x.png)}{a}$ $\mathscr{L}'$",
        r"$$\begin{equation}a\label{message}\end{equation}$$ $\ref{message}$",
        f"```html\n{markup}\n```",
        f'```"><img src=x.png>\n{markup}\n```',
    ])  # fmt: skip
    page = visit()
    ask(page, markup)
    script.say(reasoning_content=answer)
    expect(page.locator(".reasoning pre")).to_have_text([markup, markup])
    script.answer(answer)
    expect(page.locator(".answer pre")).to_have_text([markup, markup])
    expect(page.locator(".question, .answer > p:first-child, #chat-list a")).to_have_text([markup] * 3)
    expect(page.locator("#model")).to_have_text("<b>scripted")
    expect(page.locator("#transcript :is(img, script, [src], [id], [onerror])")).to_have_count(0)
    link = page.locator(".answer [href]:not(use)")
    expect(link).to_have_text(["Image: pixel"])
    expect(link).to_have_attribute("rel", "noopener noreferrer")


@pytest.mark.parametrize("is_https", [True, False])
def test_code_and_answers_can_be_copied(visit, expect, talk, is_https):
    without = "window.board = navigator.clipboard;" + "delete Navigator.prototype.clipboard" * (not is_https)
    page = visit(init=without, **CLIPBOARD)
    answer = "Run:\n\n```sh\nls -l  'a b'\n\n\tpwd\n```"
    talk(page, "How?", answer)
    for name, text in {"Copy code": "ls -l  'a b'\n\n\tpwd", "Copy": answer, "Copy question": "How?"}.items():
        button(page, name).click()
        expect(page.get_by_role("status")).to_have_text("Copied")
        assert page.evaluate("board.readText()") == text


def test_a_long_stream_redraws_only_its_end_and_keeps_the_selection(visit, script, expect):
    page = visit()
    ask(page, "Long")
    script.say(content="".join(f"Paragraph **{number}**.\n\n" for number in range(300)) + "The end")
    last = page.locator(".answer p").last
    expect(last).to_have_text("The end")
    last.select_text()
    page.evaluate("() => { document.querySelector('.answer p').textContent = 'Not drawn again'; }")
    script.say(content=" grows.\n\nAnd more.")
    expect(last).to_have_text("And more.")
    assert page.evaluate("getSelection().toString()").startswith("The end")
    expect(page.locator(".answer p").first).to_have_text("Not drawn again")


# Layout


def test_the_view_follows_while_the_draft_grows_but_not_once_the_reader_scrolls_up(visit, script, expect):
    page = visit()
    ask(page, "Long")
    for number in range(3):
        script.say(content="Line\n\n" * 30 + f"End {number}\n\n")
        expect(page.get_by_text(f"End {number}")).to_be_in_viewport(ratio=1)
        message(page).fill("Draft\n" * (4 + 4 * number))
    assert message(page).bounding_box()["height"] > 200
    page.get_by_text("End 2").hover()
    page.mouse.wheel(0, -600)
    expect(button(page, "Go to the newest text")).to_be_visible()
    script.say(content="Unseen")
    expect(page.get_by_text("Unseen")).to_be_attached()
    expect(page.get_by_text("Unseen")).not_to_be_in_viewport()
    button(page, "Go to the newest text").click()
    expect(page.get_by_text("Unseen")).to_be_in_viewport(ratio=1)


def unnamed_controls(page):
    roles = "button|link|textbox|searchbox|combobox|slider|spinbutton"
    return re.findall(rf"(?m)- (?:{roles})\b(?! \").*", page.locator("body").aria_snapshot())


def test_on_a_phone_nothing_overflows_and_every_control_has_a_name(visit, script, expect):
    script.models = [SEEING | {"id": "owner/" + "long-name" * 9}]
    page = visit(**PHONE)
    for name, field in {"Chats": "Search chats", "Settings": "System prompt"}.items():
        button(page, name).tap()
        expect(page.get_by_label(field)).to_be_in_viewport(ratio=1)
        expect(message(page)).to_be_hidden()
        assert not unnamed_controls(page)
    button(page, "Settings").tap()
    ask(page, "Q" * 200)
    wide = "x+" * 99 + "x"
    script.answer(f"{'A' * 900}\n\n```\n{wide}\n```\n\n|{wide}|\n|-|\n\n$${wide}$$\n\nSo ${wide}$.")
    for name in ("Copy", "Send", "Settings"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    assert page.locator("#scroller").evaluate("box => box.scrollWidth") == 320
    assert not unnamed_controls(page)


# Images


def picture(size, kind="PNG", **options):
    Image.new("RGB", size, "teal").save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def hand_over(page, event, data, name="picture.png"):
    """Pastes or drops a file."""
    page.evaluate(
        """([event, bytes, name]) => {
            const files = new DataTransfer();
            files.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
            const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
            document.body.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, options));
        }""",
        [event, list(data), name],
    )


def test_images_come_by_paste_drop_or_picker_and_go_as_data_urls(visit, script, expect, talk):
    script.models = [SEEING]
    page = visit()
    pasted, dropped = picture((8, 8)), picture((9, 9))
    (exif := Image.Exif())[0x0112] = 6  # shown turned by a quarter
    photo = {
        "name": "photo.jpg",
        "mimeType": "image/jpeg",
        "buffer": picture((3000, 1500), "JPEG", exif=exif),
    }
    hand_over(page, "paste", pasted)
    hand_over(page, "paste", picture((1, 1)))
    hand_over(page, "drop", dropped)
    with page.expect_file_chooser() as chooser:
        button(page, "Attach images").click()
    chooser.value.set_files(photo)
    expect(page.locator(".attachment")).to_have_count(4)
    button(page, "Remove image").nth(1).click()
    page.reload()
    expect(page.locator(".attachment img").last).to_have_js_property("naturalHeight", 2048)
    talk(page, "What is it?", "Teal", "Sure?", "Yes")
    *images, text = script.texts[0]
    assert text == {"type": "text", "text": "What is it?"}
    heads, bodies = zip(*(part["image_url"]["url"].split(",") for part in images), strict=True)
    assert heads == ("data:image/png;base64", "data:image/png;base64", "data:image/jpeg;base64")
    *unchanged, scaled = map(base64.b64decode, bodies)
    assert (unchanged, Image.open(io.BytesIO(scaled)).size) == ([pasted, dropped], (1024, 2048))

    button(page, "Delete").first.click()
    assert stored(page, "images") == []
    button(page, "Undo").click()
    expect(page.locator(".images img").first).to_have_js_property("naturalWidth", 8)
    assert len(stored(page, "images")) == 3


def test_an_image_that_cannot_be_used_is_refused_with_the_reason(visit, script, expect):
    script.models = [SEEING, {"id": "blind", "features": ["completion"]}]
    page = visit()
    expect(button(page, "Attach images")).to_be_visible()
    hand_over(page, "drop", random.Random(0).randbytes(99), "notes.png")
    expect(page.locator("#error")).to_contain_text("notes.png is not an image")
    hand_over(page, "drop", picture((8, 8)))
    page.get_by_role("combobox", name="Model").select_option("blind")
    expect(button(page, "Attach images")).to_be_hidden()
    ask(page, "Look")
    expect(page.locator("#error")).to_have_text("blind takes no images. Choose a model that does.")
    expect(message(page)).to_have_value("Look")
    expect(page.locator(".attachment")).to_have_count(1)
    assert script.requests == []


# Our own server


def test_a_chat_with_our_server_shows_what_the_model_says(visit, served, llm, expect):
    page = visit(served.url)
    button(page, "Settings").click()
    settings = {
        "Temperature": "0",
        "Max tokens": "12",
        "Top-k": "3",
        "Min-p": "0.1",
        "Repetition penalty": "1",
    }
    for name, value in settings.items():
        page.get_by_role("spinbutton", name=name).fill(value)
    messages = []
    for question in ("Hello", "Again"):
        messages.append({"role": "user", "content": question})
        expected = llm.chat(messages, temperature=0, max_tokens=12)
        ask(page, question)
        expect(page.locator(".question").last).to_have_text(question)
        expect(page.locator(".count").last).to_have_text(f"{len(expected.token_ids)} generated")
        expect(button(page, "Stop")).to_be_hidden()
        assert expected.text in [record.get("answer") for record in stored(page)]
        messages.append({"role": "assistant", "content": expected.text})
    expect(page.locator(".cached").last).to_have_text(re.compile(r"\d+ of \d+ prompt tokens cached"))
    ask(page, "word " * 20_000)
    expect(button(page, "Leave out older messages")).to_be_visible()


def test_behind_a_proxy_that_hides_the_host_the_page_says_so(visit, script, expect):
    site = StaticSite(script, STATIC)
    app = Guard(site, Access(), open_paths=site.paths)

    async def hiding_host(scope, receive, send):
        headers = [(name, b"localhost" if name == b"host" else value) for name, value in scope["headers"]]
        await app({**scope, "headers": headers}, receive, send)

    with listening(hiding_host) as url:
        page = visit(url)
        ask(page, "Hi")
        expect(page.locator(".cause")).to_contain_text("pass on the Host header")

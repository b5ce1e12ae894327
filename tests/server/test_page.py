"""The page in Chromium: against a scripted server, whose every byte a test chooses, and against ours."""

import asyncio
import importlib.resources
import json
import queue
import re
import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn

from corewise._server.app import create_app
from corewise._server.http import Access, Guard, error_body
from corewise._server.http.asgi import respond
from corewise._server.http.static import StaticSite
from support.server import pool_of

pytestmark = pytest.mark.outside

STATIC = importlib.resources.files("corewise._server") / "static"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


class Script:
    """An OpenAI server that streams what the test hands it. None ends a response."""

    def __init__(self):
        self.requests, self.refusal = [], None
        self.pending, self.hung_up = queue.SimpleQueue(), threading.Event()

    def say(self, **delta):
        self.event({"choices": [{"delta": delta, "finish_reason": None}]})

    def event(self, data):
        self.pending.put(f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode())

    def finish(self, reason="stop", tokens=1):
        self.event({"choices": [{"delta": {}, "finish_reason": reason}]})
        self.event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}})
        self.pending.put(b"data: [DONE]\n\n")

    async def __call__(self, scope, receive, send):
        body = (await receive())["body"]
        if scope["path"] == "/v1/models":
            await respond(send, 200, {}, json.dumps({"data": [{"id": "<b>scripted</b>"}]}).encode())
        elif self.refusal:
            await respond(send, self.refusal[0], {}, self.refusal[1].encode())
        else:
            self.requests.append(json.loads(body))
            await send({"type": "http.response.start", "status": 200})
            await self.stream(asyncio.ensure_future(receive()), send)

    async def stream(self, hang_up, send):
        while not hang_up.done():
            if self.pending.empty():
                await asyncio.sleep(0.01)
                continue
            piece = self.pending.get()
            more = piece is not None and b"[DONE]" not in piece
            await send({"type": "http.response.body", "body": piece or b"", "more_body": more})
            if not more:
                return
        self.hung_up.set()


def behind_proxy(app, prefix):
    async def proxy(scope, receive, send):
        if scope["path"].startswith(prefix):
            await app({**scope, "path": scope["path"].removeprefix(prefix)}, receive, send)
        else:
            await respond(send, 404, {})

    return proxy


@contextmanager
def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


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
    """Opens the page. Any script error, breach of its policy or request to elsewhere fails the test."""
    faults = []

    def open_page(app=None, keys=(), **device):
        site = StaticSite(script, STATIC)
        app = app or Guard(site, Access(keys=keys), open_paths=site.paths)
        base = stack.enter_context(listening(behind_proxy(app, "/llm"))) + "/llm/"
        page = stack.enter_context(browser.new_context(**device)).new_page()
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line)
        )
        page.on("request", lambda request: request.url.startswith(base) or faults.append(request))
        page.goto(base)
        return page

    with ExitStack() as stack:
        yield open_page
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, question):
    page.get_by_label("Message").fill(question)
    button(page, "Send").click()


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
    script.finish("length", tokens=7)
    expect(page.locator(".count")).to_have_text("7 generated")
    expect(page.locator(".ending")).to_have_text("Cut off at the token limit")
    expect(page.get_by_role("status")).to_have_text("Café")
    assert script.requests == [
        {
            "model": "<b>scripted</b>",
            "messages": [{"role": "user", "content": "Two\nlines"}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


@pytest.mark.parametrize("how", ["Stop", "Escape", "New chat"])
def test_stopping_hangs_up_and_only_a_new_chat_forgets(visit, script, expect, how):
    page = visit()
    ask(page, "One")
    script.say(content="Part")
    expect(page.locator(".answer")).to_have_text("Part")
    page.keyboard.press(how) if how == "Escape" else button(page, how).click()
    assert script.hung_up.wait(30)
    kept = [] if how == "New chat" else ["One", "Part"]
    expect(page.locator(".ending")).to_have_text(["Stopped"] if kept else [])
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#error")).to_be_empty()
    ask(page, "Two")
    script.say(content="Whole")
    expect(page.locator(".answer").last).to_have_text("Whole")
    assert [message["content"] for message in script.requests[1]["messages"]] == [*kept, "Two"]


def test_the_system_prompt_and_controls_reach_the_request(visit, script, expect):
    page = visit()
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


def test_the_key_field_appears_when_needed(visit, script, expect):
    page = visit(keys=["secret"])
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    key.fill("wrong")
    key.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That API key was not accepted.")
    key.fill("secret")
    key.press("Enter")
    expect(key).to_be_hidden()
    ask(page, "Hi")
    script.say(content="Hello")
    expect(page.locator(".answer")).to_have_text("Hello")


def test_html_stays_text(visit, script, expect):
    page = visit()
    markup = '<img src="x.png" onerror="alert(1)"><script>alert(1)</script> &amp; ![a](x.png)'
    answer = f"{markup}\n**<i>bold</i>** `<u>` 2**3**4\n```html\n{markup}\n```\nEnd"
    ask(page, markup)
    script.say(reasoning_content=markup)
    for start in range(0, len(answer), 9):
        script.say(content=answer[start : start + 9])
        expect(page.locator(".answer")).to_have_js_property("textContent", answer[: start + 9])
    expect(page.locator(".question, .reasoning p")).to_have_text([markup, markup])
    expect(page.locator("#model")).to_have_text("<b>scripted</b>")
    expect(page.locator(".answer > *")).to_have_text(["<i>bold</i>", "<u>", markup], use_inner_text=True)
    expect(page.locator("#transcript :is(img, script, i, u, a)")).to_have_count(0)


@pytest.mark.parametrize(
    ("refusal", "shown"),
    [
        ((400, json.dumps(error_body(400, "<b>Too long</b>"))), "<b>Too long</b>"),
        ((502, "<html>nginx</html>"), "The server answered 502 Bad Gateway."),
    ],
)
def test_a_refused_question_comes_back_with_the_reason(visit, script, expect, refusal, shown):
    script.refusal = refusal
    page = visit()
    ask(page, "Hi")
    expect(page.get_by_role("alert")).to_have_text(shown)
    expect(page.get_by_label("Message")).to_have_value("Hi")
    expect(page.locator(".turn")).to_have_count(0)


@pytest.mark.parametrize("error", [None, "The engine stopped."])
def test_a_broken_stream_keeps_its_text_and_says_so(visit, script, expect, error):
    page = visit()
    ask(page, "Hi")
    script.say(content="Part")
    if error:
        script.event(error_body(500, error))
    script.pending.put(None)
    expect(page.get_by_role("alert")).to_contain_text(error or "The connection was lost")
    expect(page.locator(".answer, .ending")).to_have_text(["Part", "Interrupted"])


def test_on_a_phone_nothing_overflows_and_the_newest_text_is_in_view(visit, script, expect):
    page = visit(viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True)
    button(page, "Settings").tap()
    expect(page.get_by_label("System prompt")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Message")).to_be_hidden()
    button(page, "Settings").tap()
    ask(page, "Q" * 200)
    script.say(content="A" * 2000)
    script.finish()
    expect(button(page, "Copy")).to_be_in_viewport(ratio=1)
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert page.locator("#scroller").evaluate("box => box.scrollWidth") == 320


def test_a_chat_with_our_server_shows_what_the_model_says(visit, llm, expect):
    page = visit(create_app(pool_of(llm), Access(), log=print))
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
        expect(page.locator(".turn").last.locator(".question")).to_have_text(question)
        expect(page.locator(".count").last).to_have_text(f"{len(expected.token_ids)} generated")
        expect(page.locator(".answer").last).to_have_js_property("textContent", expected.text)
        messages.append({"role": "assistant", "content": expected.text})
    expect(page.locator(".cached").last).to_have_text(re.compile(r"\d+ of \d+ prompt tokens cached"))


def test_behind_a_proxy_that_hides_the_host_the_page_says_so(visit, llm, expect):
    app = create_app(pool_of(llm), Access(), log=print)

    async def hiding_host(scope, receive, send):
        headers = [(name, b"localhost" if name == b"host" else value) for name, value in scope["headers"]]
        await app({**scope, "headers": headers}, receive, send)

    page = visit(hiding_host)
    ask(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("pass on the Host header")

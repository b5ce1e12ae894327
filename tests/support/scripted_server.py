"""A server whose every byte a test chooses, for the chat page."""

import asyncio
import json
import queue
import socket
import threading
from contextlib import contextmanager

import uvicorn

from corewise._server.http.asgi import respond


class Script:
    """An OpenAI server that streams what the test hands it. None ends a response.

    `refusal` takes a request, and may give the status and body that refuse it.
    """

    def __init__(self):
        self.requests, self.refusal = [], lambda request: None
        self.models = [{"id": "<b>scripted"}]
        self.pending, self.hung_up = queue.SimpleQueue(), threading.Event()

    def say(self, **delta):
        self.event({"choices": [{"delta": delta, "finish_reason": None}]})

    def answer(self, text):
        self.say(content=text)
        self.finish()

    def event(self, data):
        self.pending.put(f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode())

    def finish(self, reason="stop", tokens=1):
        self.event({"choices": [{"delta": {}, "finish_reason": reason}]})
        self.event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}})
        self.pending.put(b"data: [DONE]\n\n")

    @property
    def texts(self):
        """The contents of the last request's messages."""
        return [message["content"] for message in self.requests[-1]["messages"]]

    async def __call__(self, scope, receive, send):
        body = (await receive())["body"]
        if scope["path"] == "/v1/models":
            await respond(send, 200, {}, json.dumps({"data": self.models}).encode())
        elif refusal := self.refusal(json.loads(body)):
            await respond(send, refusal[0], {}, refusal[1].encode())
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

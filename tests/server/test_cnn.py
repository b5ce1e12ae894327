import gc
import io
import signal
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import Queue

import httpx
import numpy as np
import pytest
from PIL import Image

from corewise import CorewiseError, _images
from corewise._cli import main
from corewise._cnn.engines import InferenceInstance
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.settings import CnnSettings
from corewise._cnn.tuning_cache import save_tuning
from corewise._server.cnn.app import LIMITS, create_app
from corewise._server.cnn.service import ClassifyService
from corewise._server.cnn.uploads import MAX_IMAGES
from corewise._server.http import Access, listening
from corewise.vision import Classifier
from support.cnns import SIDE, Builder, photo, tiny_cnn
from support.engine import wait_until
from support.server import Served, refusal, serving_app

PATH = "/v1/classify"
ALONE = CnnSettings("onnxruntime", "fp32", threads=1, instances=1, batch=1)
FORM = {"content-type": "multipart/form-data; boundary=b"}


def png(seed):
    photo(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def files(*contents):
    return [(f"field{index}", (f"{index}.png", data)) for index, data in enumerate(contents)]


def part(disposition, data):
    return b"--b\r\ncontent-disposition: form-data; " + disposition + b"\r\n\r\n" + data + b"\r\n"


def send(served, data, headers=None):
    """Sends a request and returns its socket, unread."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(served.url).port), timeout=60)
    fields = {"host": "localhost", "content-length": len(data), **(headers or {})}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n".encode() + data)
    return connection


@contextmanager
def serving(path, *, batch=1, window_s=0.0, max_queue=256, may_batch=False, keys=()):
    settings, log = ALONE._replace(batch=batch), []
    with (
        ClassifyService(
            open_onnx_model(path), settings, window_s=window_s, max_queue=max_queue, may_batch=may_batch
        ) as cnn,
        serving_app(create_app(cnn, Access(keys=keys), log=log.append), log, keys) as served,
    ):
        yield served


@contextmanager
def held():
    """No batch finishes meanwhile. Gives the sizes of those that have begun."""
    gate, sizes, run = threading.Event(), [], InferenceInstance.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            InferenceInstance,
            "run",
            lambda *given: sizes.append(len(given[1])) or (gate.wait(60) and run(*given)),
        )
        try:
            yield sizes
        finally:
            gate.set()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("served") / "tiny.onnx")


@pytest.fixture(scope="module")
def served(path):
    with serving(path, batch=4, window_s=0.001) as started:
        yield started


@pytest.fixture(scope="module")
def expected(path):
    """The `top` that `vision run` gives."""
    with Classifier(path, threads=1) as classifier:
        yield lambda source, top_k=5: [
            {"label": label, "score": pytest.approx(score, abs=1e-5), "index": index}
            for label, score, index in classifier.classify(source, top_k=top_k)
        ]


def test_files_are_answered_in_order_and_a_bad_one_stops_no_other(served, expected, monkeypatch):
    monkeypatch.setattr(_images, "MAX_PIXELS", 60 * 44)
    photo(0, (61, 44)).save(large := io.BytesIO(), "PNG")
    good, bad = [png(seed) for seed in range(6)], [png(0)[:200], b"", large.getvalue()]
    response = served.http.post(PATH, params={"top_k": 2}, files=files(*good[:2], *bad, *good[2:]))
    results = response.json()["results"]
    assert (response.status_code, [each["file"] for each in results]) == (200, [f"{i}.png" for i in range(9)])
    assert [each["top"] for each in results if "error" not in each] == [expected(data, 2) for data in good]
    for result, cause in zip(results[2:5], ("damaged", "empty", "pixels"), strict=True):
        assert result["error"].startswith(result["file"])
        assert cause in result["error"]


@pytest.mark.parametrize("kind", ["", "image/png", "application/x-www-form-urlencoded", "application/json"])
def test_a_raw_body_goes_by_its_content(served, expected, kind):
    response = served.http.post(PATH, content=png(1), headers={"content-type": kind} if kind else {})
    assert response.json() == {"results": [{"file": None, "top": expected(png(1))}]}


def test_arrays_are_read_and_pickles_are_not(served, expected):
    array = np.random.default_rng(0).standard_normal((3, SIDE, SIDE), np.float32)
    bad = [array[1:], array * np.nan, np.array([{}], object)]
    first, *others = served.http.post(PATH, files=files(*map(npy, [array, *bad]))).json()["results"]
    assert first["top"] == expected(array)
    assert [each["error"][:5] for each in others] == ["1.png", "2.png", "3.png"]


def test_a_request_with_no_good_image_is_refused_with_each_cause(served):
    response = served.http.post(PATH, files=files(b"text", b""))
    assert refusal(response)["message"].startswith("None of the 2 images can be classified. 0.png is damaged")
    assert response.json()["results"][1]["error"] == "1.png is empty."
    assert refusal(served.http.post(PATH, content=b"[" * 100))["code"] == "invalid_image"


def test_a_browsers_form_and_its_names_stay_text(served, expected):
    names = ["猫 <b>%22.png".encode(), b"../../a\x1b[2J\xff.png"]
    body = b"".join(part(b'name="f"; filename="%s"' % name, png(2)) for name in names)
    body += part(b'name="unused"; filename=""', b"") + b"--b--\r\n"
    start, response = len(served.log), served.http.post(PATH, content=body, headers=FORM)
    assert response.content.isascii()
    assert response.json()["results"] == [
        {"file": name, "top": expected(png(2))} for name in ("猫 <b>%22.png", "../../a\x1b[2J\ufffd.png")
    ]
    wait_until(lambda: any(line.endswith("images=2 errors=0") for line in served.log[start:]))
    assert "png" not in "".join(served.log)


@pytest.mark.parametrize(
    "query",
    [*(f"top_k={k}" for k in ("0", "-1", "1001", "1.5", "", "x", "1&top_k=1", "9" * 5000)), "topk=1", "url"],
    ids=lambda query: query[:20],
)
def test_a_bad_parameter_is_refused_by_name(served, query):
    assert refusal(served.http.post(f"{PATH}?{query}", content=png(0)))["param"] == query.partition("=")[0]


_FILE = part(b'name="f"; filename="a.png"', b"x")


@pytest.mark.parametrize(
    ("headers", "body", "status", "cause"),
    [
        ({}, b"", 400, "no image"),
        (FORM, b"--b--\r\n", 400, "no image"),
        (FORM, b"", 400, "closing boundary"),
        (FORM, _FILE + _FILE[:-2], 400, "closing boundary"),
        (FORM, b"--b\r\n\r\nx\r\n--b--\r\n", 400, "not valid multipart"),
        (FORM, _FILE + part(b'name="top_k"', b"3") + b"--b--\r\n", 400, "top_k in the query"),
        (FORM, _FILE * (MAX_IMAGES + 1) + b"--b--\r\n", 413, "up to 256 files"),
        ({"content-type": "multipart/form-data"}, _FILE, 400, "no boundary"),
        ({"content-type": "application/json"}, b'{"image": "cat.png"}', 415, "JSON is not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused(served, headers, body, status, cause):
    assert cause in refusal(served.http.post(PATH, content=body, headers=headers), status)["message"]


def test_a_body_past_the_limit_is_refused_before_it_is_sent(served):
    assert LIMITS.max_bytes > _images.MAX_BYTES
    with send(served, b"", {"content-length": LIMITS.max_bytes + 1}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("start", "end"), [(png(0), b"--b--"), (b"bad", b"--b--"), (b"cut", b"")], ids=len)
def test_uploads_are_freed_without_waiting_for_a_collection(served, start, end):
    body = part(b'name="f"; filename="a.png"', start + bytes(2**22)) * 2 + end
    gc.disable()
    tracemalloc.start()
    try:
        with send(served, body, FORM) as connection:
            assert connection.recv(12) == (b"HTTP/1.1 200" if start == png(0) else b"HTTP/1.1 400")
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 2**21, 3)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_other_routes_and_keys(path):
    with serving(path, batch=2, window_s=0.5, keys=["secret"]) as served:
        (model,) = served.http.get("/v1/models").json()["data"]
        assert model["input"] == {"shape": [3, SIDE, SIDE], "dtype": "float32"}
        assert model["settings"] == ALONE._asdict() | {"batch": 2, "tuned": None, "window_s": 0.5}
        refusal(served.http.get(PATH), 405)
        refusal(served.http.get("/v1/other"), 404)
        refusal(served.http.post(PATH, content=png(0), headers={"origin": "https://example.com"}), 403)
        del served.http.headers["authorization"]
        assert served.http.get("/health").json() == {"status": "ok"}
        refusal(served.http.get("/metrics"), 401)
        refusal(served.http.post(PATH, content=png(0)), 401)


def test_requests_share_a_batch_within_the_window_and_metrics_say_so(path, expected):
    with serving(path, batch=3, window_s=60) as served, ThreadPoolExecutor(3) as clients:
        answers = clients.map(lambda seed: served.http.post(PATH, files=files(png(seed), b"x")), range(3))
        tops = [answer.json()["results"][0]["top"] for answer in answers]
        assert tops == [expected(png(seed)) for seed in range(3)]
        counts = {"batch_size": 1, "inference_seconds": 1, "queue_seconds": 3, "decode_seconds": 6}
        assert {name: served.metric(f"{name}_count") for name in counts} == counts
        assert served.metric("batch_size_sum") == served.metric("images_total", outcome="classified") == 3
        assert served.metric("images_total", outcome="error") == 3
        assert served.metric("requests_total", route=PATH, status="200") == 3


def test_a_full_server_says_429_and_recovers(path):
    with serving(path, max_queue=1) as served, ThreadPoolExecutor(1) as client:
        with held():
            admitted = client.submit(served.http.post, PATH, files=files(png(0), png(1)))
            wait_until(lambda: (served.metric("pending_images"), served.metric("waiting_images")) == (2, 1))
            response = served.http.post(PATH, content=png(0))
            assert refusal(response, 429)["code"] == "rate_limit_exceeded"
            assert response.headers["retry-after"] == "1"
        assert admitted.result().status_code == 200
        assert served.http.post(PATH, files=files(*[png(0)] * 3)).status_code == 200


def test_decoding_runs_only_a_little_ahead_and_a_hang_up_drops_the_rest(path):
    body = part(b'name="f"; filename="a.png"', png(0)) * 20 + b"--b--\r\n"
    with serving(path) as served:
        with held() as sizes:
            with send(served, body, FORM):
                wait_until(lambda: sizes and served.metric("waiting_images") == 3)
            wait_until(lambda: served.metric("images_total", outcome="cancelled") == 20)
        assert served.http.post(PATH, content=png(0)).status_code == 200
        assert (sizes, served.metric("batch_size_sum"), served.metric("decode_seconds_count")) == ([1], 2, 5)
        assert served.metric("pending_images") == 0
        assert "status=499" in served.log[0]


def test_large_images_are_decoded_on_one_thread(served, monkeypatch):
    threads, clean = set(), _images.clean
    monkeypatch.setattr(_images, "clean", lambda *given: threads.add(threading.get_ident()) or clean(*given))
    Image.new("1", (4001, 4000)).save(file := io.BytesIO(), "PNG")
    results = served.http.post(PATH, files=files(*[file.getvalue()] * 3)).json()["results"]
    assert ([len(result["top"]) > 0 for result in results], len(threads)) == ([True] * 3, 1)


def test_a_failed_batch_is_the_servers_fault_and_the_next_is_served(served, monkeypatch, caplog):
    def fail(*_):
        raise CorewiseError("Out of memory.")

    with monkeypatch.context() as patch:
        patch.setattr(InferenceInstance, "run", fail)
        assert refusal(served.http.post(PATH, files=files(png(0), png(1))), 500)["code"] == "model_error"
    assert "Out of memory." in caplog.text
    assert served.http.post(PATH, content=png(0)).status_code == 200


def test_a_model_that_only_claims_to_take_batches_gets_one_image_at_a_time(tmp_path, caplog):
    net = Builder()
    net.op("Reshape", "scores", "x", net.constant("shape", [1, 4], np.int64))
    path = net.save(tmp_path / "rigid.onnx", {"x": ["batch", 4]}, {"scores": [1, 4]})
    with serving(path, window_s=0.05, may_batch=True) as served:
        results = served.http.post(PATH, files=files(*map(npy, np.eye(4)))).json()["results"]
    assert [result["top"][0]["index"] for result in results] == [0, 1, 2, 3]
    assert "one image at a time" in caplog.text


def serve(*arguments):
    return main(["vision", "serve", "--port", "0", "--threads", "1", *map(str, arguments)])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *[(["--window", time], "--window") for time in ("2", "-1ms", "11s", "soon", "")],
        (["--batch", 0], "batch"),
        (["--port", 65_536], "--port"),
        (["--max-queue", -1], "--max-queue"),
        (["--served-model-name", "\udcff"], "Unicode"),
        (["--api-key", ""], "API key"),
        (["--tuned", "speed"], "tuned"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_opened(capsys, flags, cause):
    assert serve("absent.onnx", *flags) == 2
    assert cause in capsys.readouterr().err


def test_a_model_that_is_no_classifier_is_refused(tmp_path, capsys):
    net, shape = Builder(), ["batch", 3, 8, 8]
    net.op("Relu", "y", "x")
    assert serve(net.save(tmp_path / "map.onnx", {"x": shape}, {"y": shape})) == 2
    assert "not a score for each class" in capsys.readouterr().err


def test_the_batch_comes_from_the_flag_the_tuning_or_the_file_and_is_otherwise_8(
    tmp_path, capsys, monkeypatch
):
    def settings(*arguments):
        assert serve(*arguments) == 0
        return capsys.readouterr().err.splitlines()[0]

    monkeypatch.setattr(listening, "run", lambda *_, on_ready: on_ready())
    free, fixed = tiny_cnn(tmp_path / "free.onnx", seed=71), tiny_cnn(tmp_path / "fixed.onnx", batch=2)
    assert settings(free).endswith("batch 8, window 2.00 ms")
    assert settings(free, "--batch", 1, "--window", 0).endswith("batch 1, window 0 µs")
    assert settings(fixed, "--window", "0ms").endswith("batch 2, window 0 µs")
    save_tuning(model := open_onnx_model(free), "latency", model, ALONE)
    assert settings(free).startswith(f"Tuned for latency: {ALONE},")


def test_sigterm_closes_the_port_and_finishes_what_was_accepted(path, expected, monkeypatch):
    def is_listening(served):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(served.url).port)) == 0

    def client():
        served = Served(urls.get(timeout=60), None, None)
        with closing(served.http), ThreadPoolExecutor(1) as thread, held():
            try:
                assert served.http.get("/v1/models/tiny").status_code == 200
                answer = thread.submit(served.http.post, PATH, files=files(png(0), png(1)))
                wait_until(lambda: served.metric("pending_images") == 2)
            finally:
                handlers[signal.SIGTERM](signal.SIGTERM, None)
            wait_until(lambda: not is_listening(served))
        return answer.result()

    urls, handlers, listen = Queue(), {}, listening.listen
    monkeypatch.setattr(listening, "listen", lambda listener: urls.put(url := listen(listener)) or url)
    monkeypatch.setattr(listening, "limit_gil_holds", lambda: None)
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.delenv("COREWISE_API_KEY", raising=False)
    with ThreadPoolExecutor(1) as thread:
        response = thread.submit(client)
        assert serve(path, "--served-model-name", "tiny", "--batch", 1) == 0
    assert [each["top"] for each in response.result().json()["results"]] == [
        expected(png(0)),
        expected(png(1)),
    ]

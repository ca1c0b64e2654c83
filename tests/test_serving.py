"""`svcil serve`, as a real process over HTTP, and its batching."""

import http.client
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import pytest
from helpers import make_images, read_all_files, write_class_images
from PIL import Image

from svcil_jax import Classifier
from svcil_jax.data.inputs import EncodedImage
from svcil_jax.runtime.batched_function import BatchedFunction, use_small_batches
from svcil_jax.serving.batcher import Batcher
from svcil_jax.serving.prediction import PredictionRequest, predict_batch
from svcil_jax.storage.store import Store

LABELS = ["cat", "dog", "hamster"]
MAX_UPLOAD_BYTES = 200_000
TIMEOUT_SECONDS = 300
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'


class Server(NamedTuple):
    client: httpx.Client
    model_path: Path

    def post_files(self, *files, **parameters):
        return self.client.post("/predict", files=[("file", f) for f in files], params=parameters)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.client.base_url.port, TIMEOUT_SECONDS)


def make_upload(label, image_format="PNG"):
    Image.fromarray(make_images(label, 1, start=50)[0]).save(buffer := io.BytesIO(), image_format)
    return f"{label}.{image_format.lower()}", buffer.getvalue()


def make_request(*uploads, **options):
    return PredictionRequest([EncodedImage(content, name) for name, content in uploads], **options)


@pytest.fixture(scope="module")
def reference_path(backbone_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    model = Classifier.create(directory / "model", {"backbone.name": backbone_directory})
    model.learn(write_class_images(directory / "photos", LABELS))
    return directory / "model"


@pytest.fixture(scope="module")
def server(reference_path, tmp_path_factory):
    """One server process. Each test leaves its model with the classes LABELS."""
    model_path = shutil.copytree(reference_path, tmp_path_factory.mktemp("served") / "model")
    command = [sys.executable, "-m", "svcil_jax.main", "serve", model_path, "--port", "0"]
    command += ["--max-upload-bytes", str(MAX_UPLOAD_BYTES)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().removeprefix("Serving on ").strip()
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                yield Server(client, model_path)
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize("labels", [["dog"], [*LABELS, "parrot"]])
def test_predict_returns_rows_of_command(server, svcil, tmp_path, monkeypatch, labels):
    uploads = dict(map(make_upload, labels))
    monkeypatch.chdir(tmp_path)
    for name, content in uploads.items():
        Path(name).write_bytes(content)
    options = "--format", "jsonl", "--top", 2, "--reject-below", 0.3
    lines = svcil("predict", server.model_path, *uploads, *options)[1].splitlines()
    rows = server.post_files(*uploads.items(), top=2, reject_below=0.3).json()
    assert len(rows) == len(labels)
    for row, expected in zip(rows, map(json.loads, lines), strict=True):
        assert row.pop("top") == [pytest.approx(entry, abs=1e-3) for entry in expected.pop("top")]
        assert row == pytest.approx(expected, abs=1e-3)


def test_predict_names_unreadable_images(server):
    truncated = "cut.png", make_upload("cat")[1][:200]
    response = server.post_files(make_upload("cat"), truncated, ("empty.jpg", b""))
    assert response.status_code == 422
    expected = [{"index": 1, "path": "cut.png"}, {"index": 2, "path": "empty.jpg"}]
    assert response.json()["unreadable"] == expected
    assert "empty.jpg: it is empty" in response.json()["detail"]


def test_predict_treats_file_name_as_text(server, reference_path):
    for name in str(reference_path.parent / "photos/cat/0.png"), "../<b>é.png":
        (row,) = server.post_files((name, make_upload("dog")[1])).json()
        assert (row["path"], row["label"]) == (name, "dog")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"json": {"file": "a.png"}}, 422),
        ({"data": {"file": "a.png"}}, 422),
        ({"files": {"image": ("a.png", b"")}}, 422),
        ({"content": b"text", "headers": MULTIPART_HEADERS}, 400),
        ({"files": [("file", ("a.png", b""))] * 65}, 400),
        ({"files": {"file": make_upload("cat")}, "params": {"top": -1}}, 422),
        ({"files": {"file": make_upload("cat")}, "params": {"reject_below": "nan"}}, 422),
    ],
)
def test_predict_rejects_invalid_request(server, options, status):
    assert server.client.post("/predict", **options).status_code == status


@pytest.mark.parametrize("is_chunked", [False, True])
def test_predict_rejects_large_body_before_its_end(server, is_chunked):
    connection, chunk = server.connect(), PART_HEADER + bytes(MAX_UPLOAD_BYTES)
    framing = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": str(10**9)}
    connection.request("POST", "/predict", headers=MULTIPART_HEADERS | framing)
    if is_chunked:
        connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
    response = connection.getresponse()
    assert response.status == 413
    assert "200,000" in json.load(response)["detail"]
    connection.close()


def build_png_header(side):
    header = b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0)
    content = make_upload("cat")[1]
    return content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:]


def build_jpeg_header(side):
    content = make_upload("cat", "JPEG")[1]
    offset = content.index(b"\xff\xc0") + 5
    return content[:offset] + struct.pack(">HH", side, side) + content[offset + 4 :]


@pytest.mark.parametrize("build_header", [build_png_header, build_jpeg_header])
@pytest.mark.parametrize(("side", "count"), [(20_000, 1), (9_000, 1), (7_500, 4)])
def test_predict_rejects_too_many_pixels(server, build_header, side, count):
    response = server.post_files(*[("large", build_header(side))] * count)
    assert response.status_code == 413
    assert f"large has {side**2:,} pixels" in response.json()["detail"]


def test_info_has_classes_and_limits_but_no_local_path(server, backbone_directory):
    response = server.client.get("/info")
    assert response.json()["classes"] == LABELS
    assert response.json()["backbone"] == backbone_directory.name
    assert response.json()["limits"]["upload_bytes"] == MAX_UPLOAD_BYTES
    assert os.sep not in response.text


def test_server_has_no_documentation_pages(server):
    paths = "/docs", "/redoc", "/openapi.json"
    assert {server.client.get(path).status_code for path in paths} == {404}


def test_loopback_server_checks_host_header(server):
    hosts = "localhost:80", "127.0.0.1", "example.test"
    responses = [server.client.get("/healthz", headers={"Host": host}) for host in hosts]
    assert [response.status_code for response in responses] == [200, 200, 400]


def test_server_recovers_from_missing_model(server):
    moved_path = server.model_path.rename(server.model_path.with_name("moved"))
    try:
        responses = server.client.get("/healthz"), server.post_files(make_upload("cat"))
    finally:
        moved_path.rename(server.model_path)
    assert [response.status_code for response in responses] == [503, 503]
    assert not any(os.sep in response.text for response in responses)
    assert server.post_files(make_upload("cat")).json()[0]["label"] == "cat"


def test_server_writes_nothing_and_takes_no_lock(server):
    with Store(server.model_path, "model").acquire_write_lock():
        files = read_all_files(server.model_path.parent)
        assert server.post_files(*[make_upload("cat")] * 40).status_code == 200
        assert read_all_files(server.model_path.parent) == files


def test_concurrent_clients_see_learn_and_forget(server):
    model, upload = Classifier.open(server.model_path), make_upload("parrot")
    client_count, stop_event = 8, threading.Event()

    def list_classes():
        response = server.post_files(upload, top=10).raise_for_status()
        return {entry["label"] for entry in response.json()[0]["top"]}

    def run_client(index):
        while not stop_event.wait(0.1):
            if index:
                assert list_classes() >= {*LABELS}
            else:
                assert server.post_files(("empty.png", b"")).status_code == 422

    with ThreadPoolExecutor(client_count) as pool:
        futures = [pool.submit(run_client, index) for index in range(client_count)]
        try:
            model.learn(make_images("parrot", 6), ["parrot"] * 6)
            classes_after_learn = list_classes()
            model.forget("parrot")
            classes_after_forget = list_classes()
        finally:
            stop_event.set()
    assert [future.exception() for future in futures] == [None] * client_count
    assert classes_after_learn == {*LABELS, "parrot"}
    assert classes_after_forget == {*LABELS}


def test_serve_reports_invalid_arguments(server, svcil, tmp_path):
    assert "--port must be" in svcil("serve", tmp_path, "--port", 70_000)[2]
    assert "in use" in svcil("serve", tmp_path, "--port", server.client.base_url.port)[2]
    assert "holds no model" in svcil("serve", tmp_path, "--port", 0)[2]
    Classifier.create(tmp_path, {"backbone.name": "none"})
    assert "backbone.name is none" in svcil("serve", tmp_path, "--port", 0)[2]


def test_serve_reports_missing_extra(svcil, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "requires the serve extra" in svcil("serve", tmp_path)[2]


def test_predict_batch_separates_requests(reference_path):
    requests = [
        make_request(("empty.png", b""), make_upload("cat")),
        make_request(make_upload("dog"), top=1),
        make_request(make_upload("dog"), reject_below=1),
    ]
    results = predict_batch(Classifier.open(reference_path), requests)
    assert [result.unreadable for result in results] == [{0: "empty.png: it is empty"}, {}, {}]
    rows = [row for result in results for row in result.rows]
    expected = [("cat", False), ("dog", True), (None, False)]
    assert [(row["label"], "top" in row) for row in rows] == expected


@pytest.mark.parametrize(("operation", "expected_count"), [("forget", 2), ("learn", 1)])
def test_predict_batch_repeats_only_after_forget(
    reference_path, tmp_path, monkeypatch, operation, expected_count
):
    model_path = shutil.copytree(reference_path, tmp_path / "model")
    model, writer = Classifier.open(model_path), Classifier.open(model_path)
    assess, calls = model.assess, []

    def assess_then_write(images, **options):
        calls.append(assess(images, **options))
        if len(calls) == 1 and operation == "forget":
            writer.forget("cat")
        elif len(calls) == 1:
            writer.learn(make_images("parrot", 6), ["parrot"] * 6)
        return calls[-1]

    monkeypatch.setattr(model, "assess", assess_then_write)
    (result,) = predict_batch(model, [make_request(make_upload("cat"), top=10)])
    assert len(calls) == expected_count
    assert {entry["label"] for entry in result.rows[0]["top"]} == {*LABELS} & {*writer.classes}


def test_new_generation_reuses_backbone(reference_path, tmp_path):
    model_path = shutil.copytree(reference_path, tmp_path / "model")
    model, requests = Classifier.open(model_path), [make_request(make_upload("cat"))]
    predict_batch(model, requests)
    Classifier.open(model_path).forget("cat")
    shutil.rmtree(Store(model_path, "model").assets_directory)  # Loading it again would fail.
    assert predict_batch(model, requests)[0].rows[0]["label"] in ("dog", "hamster")


def test_batcher_groups_waiting_requests_and_isolates_failure():
    batches, started_event, release_event = [], threading.Event(), threading.Event()

    def process_batch(requests):
        batches.append(requests)
        started_event.set()
        release_event.wait(TIMEOUT_SECONDS)
        return [int(request) for request in requests]

    batcher = Batcher(process_batch, max_batch_size=4)
    futures = [batcher.submit("0")]
    started_event.wait(TIMEOUT_SECONDS)
    batcher.submit("9").cancel()
    futures += map(batcher.submit, ["11", "22", "33333", "4", "x"])
    release_event.set()
    assert isinstance(futures.pop().exception(TIMEOUT_SECONDS), ValueError)
    assert [future.result() for future in futures] == [0, 11, 22, 33333, 4]
    assert batches == [["0"], ["11", "22"], ["33333"], ["4", "x"], ["4"], ["x"]]


def test_small_batches_apply_only_within_block():
    function = BatchedFunction(lambda rows: rows + len(rows), (), (), 64)
    with use_small_batches():
        assert [function(np.zeros(count))[0] for count in (1, 2, 33)] == [1, 32, 64]
    assert function(np.zeros(1))[0] == 64


def test_body_without_closing_boundary_is_rejected(server):
    part = PART_HEADER + make_upload("cat")[1] + b"\r\n"
    response = server.client.post("/predict", content=2 * part, headers=MULTIPART_HEADERS)
    assert response.status_code == 400
    content = 2 * part + b"--b--\r\n"
    assert (
        len(server.client.post("/predict", content=content, headers=MULTIPART_HEADERS).json()) == 2
    )


def test_stored_threshold_applies_unless_overridden(reference_path, tmp_path):
    model = Classifier.open(shutil.copytree(reference_path, tmp_path / "model"))
    model.calibrate(0.5)
    upload = make_upload("owl")
    results = predict_batch(model, [make_request(upload), make_request(upload, reject_below=0)])
    assert [result.rows[0]["label"] is None for result in results] == [True, False]

"""The status page, in a real browser."""

import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI
from PIL import Image
from playwright.sync_api import expect

import opserve
from examples.local_server import free_port
from opserve_client import Client
from tests.support import hub_folders, models
from tests.support.browser import CHROMIUM, chromium
from tests.support.server import InProcess, Server, run_cli, wait_until

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture
def visit():
    """Open a page, and see afterwards that it asked only its own server, and raised no error."""
    with chromium() as browser:

        @contextmanager
        def open_page(url, **options):
            page = browser.new_context(**options).new_page()
            problems = []
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
            page.on("request", lambda sent: url.rstrip("/") in sent.url or problems.append(sent.url))
            page.goto(url)
            yield page
            assert not problems
            page.close()

        yield open_page


def row_of(page, name):
    return page.locator("#models tr", has=page.get_by_role("button", name=name, exact=True))


def try_model(page, name, fill):
    page.keyboard.press("Escape")
    row_of(page, name).get_by_role("button").click()
    expect(page.locator("#try")).to_be_visible()
    fill(page.locator("#fields"))
    page.get_by_role("button", name="Run").click()
    return page.locator("#result")


def test_it_shows_what_is_served_and_tries_models(visit, tmp_path):
    folder = tmp_path / "models"
    models.fill_folder(folder)
    models.settings(folder / "double.onnx", max_batch_size=16)
    (folder / f"{MARKUP}.onnx").write_bytes(b"")
    assert run_cli("import", hub_folders.image_classifier(tmp_path / "colours"), "--models", folder).returncode == 0
    (tmp_path / "green.jpg").write_bytes(hub_folders.image_file(Image.new("RGB", (40, 30), "green"), "JPEG"))
    with Server("--models", folder) as server, Client(server.url) as client, visit(server.url) as page:
        client.put("weights", np.zeros((1024, 512), np.float32))
        client.create_table("docs", {MARKUP: ("INT32", [])}).upsert(range(1500))
        expect(page.locator("#state")).to_have_text("Ready")
        expect(page.locator("#models tbody tr").first).to_contain_text("Not served")
        expect(row_of(page, "broken")).to_contain_text("broken.onnx")
        expect(page.locator("#models")).to_contain_text(MARKUP)
        expect(page.locator("#tables tbody")).to_contain_text(f"docs{MARKUP}1,500")
        expect(page.locator("#tensors tbody")).to_contain_text("weightsFP32 [1024, 512]12 MiB")

        def shows_the_batch():
            client.infer("double", {"x": np.ones(7, np.float32)})
            return row_of(page, "double").locator("td").last.inner_text() == "7"

        wait_until(shows_the_batch)
        assert float(page.locator("#rate .figure").inner_text()) > 0
        expect(row_of(page, "double").locator("polyline")).to_have_count(1)

        expect(try_model(page, "text", lambda fields: fields.locator("textarea").fill(MARKUP))).to_contain_text(
            2 * MARKUP
        )
        expect(page.locator("#inputs")).to_have_text("aBYTES [-1]")
        expect(try_model(page, "triple", lambda fields: None).locator("pre")).to_have_text("3")
        refused = try_model(page, "double", lambda fields: fields.locator("textarea").fill(f'{{"{MARKUP}": 1}}'))
        expect(refused).to_contain_text(f"no member '{MARKUP}'")
        labelled = try_model(
            page, "colours", lambda fields: fields.locator("input").set_input_files(tmp_path / "green.jpg")
        )
        best = client.infer("colours", {"image": [(tmp_path / "green.jpg").read_bytes()]})["labels"][0, 0].decode()
        expect(labelled.locator(".timing")).to_contain_text("pixels")
        assert labelled.locator("pre").first.inner_text().startswith(best)
        assert page.locator("img[src=x]").count() == 0

        server.kill()
        expect(page.locator("#state")).to_have_text("No answer")


def test_it_asks_for_the_key_under_a_root_path(visit):
    with Server("--api-key", "writer", "--read-key", "reader", "--root-path", "/ml") as server:
        assert server.get("/v2/status").status == 401
        assert server.get("/status/..").status == 404
        with visit(f"{server.url}/ml", color_scheme="dark") as page:
            for key, outcome in (("wrong", "not one of this server's"), ("reader", "No models")):
                page.get_by_label("Key").fill(key)
                page.get_by_role("button", name="Open").click()
                expect(page.get_by_text(outcome)).to_be_visible()
            page.reload()
            expect(page.locator("#state")).to_have_text("Ready")
            assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 16, 22)"


def test_500_models_on_a_phone(visit, tmp_path):
    models.scale(tmp_path / f"{'long' * 30}.onnx", 2)
    for number in range(499):
        shutil.copy(tmp_path / f"{'long' * 30}.onnx", tmp_path / f"model-{number}.onnx")
    with InProcess(models=tmp_path) as server, visit(server.url, viewport={"width": 360, "height": 700}) as page:
        expect(page.locator("#models .heading")).to_contain_text("500 of 500 ready")
        assert page.locator("html, .rows").evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")
        page.get_by_label("Filter the models").fill("MODEL-49")
        expect(page.locator("#models tbody tr")).to_have_count(10)


def test_in_a_mounted_app(visit, tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    inner = opserve.create_app(models=tmp_path)
    app = FastAPI(lifespan=inner.router.lifespan_context)
    app.mount("/ml", inner)
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        with visit(f"http://127.0.0.1:{port}/ml") as page:
            expect(try_model(page, "double", lambda fields: None).locator("pre")).to_have_text("2")
    finally:
        server.should_exit = True
        thread.join()

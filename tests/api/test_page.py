import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.proxy import tls_proxy
from tests.server import Server, eventually

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
    )
    yield page
    page.close()
    assert not faults


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_chat_by_keyboard(page, real_server):
    page.goto(real_server.url)
    expect(page.get_by_label("Model")).to_have_value(Server.REAL_MODEL)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("30")
    question = "Repeat this: <b>it's</b> <img src=x> 🦜"
    say(page, question)
    expect(page.locator(".figures")).to_have_text(
        re.compile(r"First token in \d+ ms · \d+ tokens/s · \d+ of \d+")
    )
    expected = real_server.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": question}], temperature=0, max_tokens=30
    )
    reply = page.locator(".assistant .text").last
    assert reply.text_content() == expected.json()["choices"][0]["message"]["content"]
    assert page.locator("#messages :is(b, img)").count() == 0

    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tooltip").locator("tr")).to_have_count(5)
    page.keyboard.press("Escape")
    reply.locator(".token").nth(1).hover()
    expect(page.get_by_role("tooltip")).to_contain_text("%")

    page.get_by_role("button", name="Copy as curl").click()
    assert (
        "[DONE]"
        in subprocess.run(
            page.locator("#curl").text_content(), shell=True, capture_output=True, text=True
        ).stdout
    )


def test_stop_ends_the_work_on_a_phone_in_the_dark(page, real_server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(real_server.url)
    page.get_by_label("Most tokens").fill("4000")
    page.get_by_label("Temperature").fill("50")
    before = real_server.metric("request_success_total", finished_reason="abort")
    say(page, "Go on")
    page.locator(".token").first.wait_for()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_have_text("Stopped")
    real_server.wait_until_idle()
    assert real_server.metric("request_success_total", finished_reason="abort") == before + 1
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 24, 27)")


def test_the_printed_link_opens_the_exports_with_no_question(page, server):
    with page.expect_response("**/v1/exports") as listing:
        page.goto(re.search(r"Admin at +(\S+)", server.log)[1])
    assert (listing.value.status, page.url) == (200, f"{server.url}/#export")
    with page.expect_response("**/v1/exports") as listing:
        page.reload()
    assert listing.value.status == 200


def test_a_page_of_another_origin_cannot_generate(page, server, tmp_path):
    with Server(tmp_path) as other:
        page.goto(f"{other.url}/health")
        before = server.metric("http_requests_total", status="403")
        request = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "Once"}'})"""
        page.evaluate(request, f"{server.url}/v1/completions")
        eventually(lambda: server.metric("http_requests_total", status="403") == before + 1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="It needs openssl.")
@pytest.mark.parametrize("rewrites_host", [False, True])
def test_a_chat_through_a_tls_proxy(browser, server, tmp_path, rewrites_host):
    with (
        tls_proxy(server.url, tmp_path, rewrites_host) as url,
        browser.new_context(ignore_https_errors=True) as tabs,
    ):
        page = tabs.new_page()
        page.goto(url)
        expect(page.get_by_label("Model")).to_have_value("tiny")
        page.get_by_label("Most tokens").fill("5")
        say(page, "Hello")
        expect(page.locator(".figures")).to_contain_text("First token")
        assert page.request.get(f"{url}/v1/exports").status == 401


def test_an_export_behind_a_key(page, checkpoint, tmp_path):
    with Server(tmp_path, "--admin-key", "root", "--checkpoint-root", checkpoint.parent) as server:
        page.goto(f"{server.url}/#export")
        page.get_by_label("Key", exact=True).fill("root")
        page.keyboard.press("Enter")
        page.get_by_label("Checkpoint").fill(checkpoint.name)
        page.get_by_label("Name").fill("mine")
        page.keyboard.press("Enter")
        expect(page.get_by_role("progressbar")).to_be_visible()
        expect(page.get_by_role("cell", name="overall")).to_be_visible(timeout=120_000)
        page.get_by_role("button", name="Load and chat").click()
        expect(page.get_by_label("Model")).to_have_value("mine")
        say(page, "Hello")
        expect(page.locator(".figures")).to_contain_text("First token")

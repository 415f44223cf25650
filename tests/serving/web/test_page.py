import shutil

import pytest
from fake_service import start_fake_service
from playwright.sync_api import expect, sync_playwright
from servers import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
NO_BACKGROUND_NETWORK_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '<img src=x onerror="document.title=1"> <b>bold</b>'


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
def test_page_applies_settings_escapes_markup_and_stops_stream():
    with start_fake_service(api_keys=("secret",)) as clients, sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=CHROMIUM, args=NO_BACKGROUND_NETWORK_FLAGS
        ).new_page()
        engine, urls, errors = clients.engine, [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(clients.url)
        expect(page.locator("#status")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Temperature").fill("0.3")
        expect(page.locator("#kernels")).to_have_text(engine.description)

        def send_message(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")

        engine.scripted_output, engine.token_delay = MARKUP, 0.01
        send_message("<i>Hi</i>")
        expect(page.locator(".assistant")).to_have_text(MARKUP)
        expect(page.locator("#status")).to_contain_text("tokens/s")
        expect(page.locator("main img, main b, main i, pre b")).to_have_count(0)
        expect(page.locator("#send")).to_be_visible()
        assert engine.submitted_requests[-1].params.temperature == 0.3

        engine.scripted_output, engine.token_delay = "on and " * 2000, 0.05
        send_message("More")
        expect(page.locator(".assistant").last).to_contain_text("on and on")
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: len(engine.active_generators) == 0)
        assert engine.last_prompt_text == f"[user]<i>Hi</i>[assistant]{MARKUP}[user]More[assistant]"
        assert all(url.startswith(clients.url) for url in urls)
        assert not errors

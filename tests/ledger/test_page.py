import os
import re
import shutil

import pytest

from spendgate.ledger.page import page
from tests.ledger.samples import HOSTILE, call

CALLS = [call(1, label="plan", written=8000), call(20, read=8000, model="small"), call(40, label="plan", output=4000)]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


def brightness(tab, style):
    return sum(map(int, re.findall(r"\d+", tab.evaluate(f"getComputedStyle(document.body).{style}"))[:3])) / 3


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 340)])
def test_in_a_browser_the_page_fits_loads_nothing_and_shows_hostile_names_as_text(browser, scheme, width):
    hostile = [call(50, fresh=0, output=0, label=text, model=text) for text in [*HOSTILE[3:8], "w" * 300]]
    tab = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
    fetched = []
    tab.route("**/*", lambda route: (fetched.append(route.request.url), route.abort()))
    tab.set_content(page("</title><img src=x>", 200_000_000, CALLS + hostile, 50_000_000))

    assert tab.inner_text("h1") == "</title><img src=x>"
    assert "<script>alert(1)</script>" in tab.inner_text("main")
    assert (fetched, tab.locator("script, img, a").count()) == ([], 0)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert (brightness(tab, "backgroundColor") > brightness(tab, "color")) == (scheme == "light")
    # $0.1074 of $0.20: the line ends a little over halfway up to the cap.
    line, plot = (tab.eval_on_selector(name, "e => e.getBBox().height") for name in (".line", "svg"))
    assert line / plot == pytest.approx(0.537, abs=0.005)
    tab.close()


@pytest.mark.parametrize("width", [340, 810])
def test_an_amount_in_the_thousands_stays_on_one_line(browser, width):
    tab = browser.new_page(viewport={"width": width, "height": 800})
    tab.set_content(page("company", 5_000 * 10**9, [call(fee=2_262 * 10**9)]))
    count_lines = "e => { const r = new Range(); r.selectNode(e.firstChild); return r.getClientRects().length }"
    assert [figure.evaluate(count_lines) for figure in tab.locator("dd").all()] == [1, 1, 1, 1]
    assert tab.inner_text("dd").startswith("$2,262.01\n")
    tab.close()


def test_the_page_states_spend_what_is_left_and_cache_savings():
    html = page("daily", 200_000_000, CALLS, 50_000_000)
    assert "<dt>Spent</dt><dd>$0.1074" in html
    assert "<dt>Left</dt><dd>$0.0426" in html
    assert "<dt>Cache savings</dt><dd>$0.0156" in html  # 8,000 × ($2.70 saved - $0.75 extra) per million


def test_only_a_live_page_reloads():
    assert 'http-equiv="refresh" content="5"' in page("t", None, CALLS, refresh_seconds=5)
    assert "refresh" not in page("t", None, CALLS)


@pytest.mark.parametrize("cap", [None, 0, 1, 10**18])
@pytest.mark.parametrize("calls", [[], [call(fresh=0, output=0)], [call(fresh=-5000)], CALLS])
def test_any_cap_and_spend_can_be_drawn(cap, calls):
    assert ("<svg" in page("t", cap, calls)) == bool(calls)


def test_the_page_stays_small_however_many_calls_there_are():
    assert len(page("t", None, (call(step, label=f"task {step}") for step in range(1, 20_000)))) < 60_000

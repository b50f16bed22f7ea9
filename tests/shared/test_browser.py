"""The served report, in Chromium."""

from tests.ledger.test_page import brightness, browser  # noqa: F401
from tests.shared.helpers import new_token, set_budget


def sign_in(tab, token):
    tab.get_by_label("Token").fill(token)
    tab.get_by_role("button").click()


def test_a_token_opens_its_live_report_and_is_in_no_address_or_cookie(browser, serve, provider, cli, sqlite_url):  # noqa: F811
    server = serve(sqlite_url)
    set_budget(sqlite_url, "company", "777")
    set_budget(sqlite_url, "team", "0.01", per="month", parent="company")
    token = new_token(sqlite_url, "team")
    context = browser.new_context(base_url=server.url)
    tab, requests = context.new_page(), []
    tab.on("request", lambda request: requests.append(request))

    tab.goto("/report")
    sign_in(tab, "sg-guess")
    assert "does not know this token" in tab.get_by_role("alert").inner_text()
    sign_in(tab, f"{token} ")
    tab.get_by_text("No calls yet").wait_for()
    server.chat(token)
    tab.get_by_text("gpt-4o").first.wait_for()  # The page reloads itself.
    assert tab.inner_text("h1").startswith("team")
    assert f"${provider.bill:.4f}" in tab.inner_text("dl")
    assert "company" not in tab.content()

    for scheme, width in (("light", 1280), ("dark", 340)):
        tab.emulate_media(color_scheme=scheme)
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert (brightness(tab, "backgroundColor") > brightness(tab, "color")) == (scheme == "light")

    assert {request.url for request in requests} == {f"{server.url}/report"}
    assert not any(request.headers.get("referer") for request in requests)
    (cookie,) = context.cookies()
    assert cookie["httpOnly"] and token not in cookie["value"]
    assert server.chat(cookie["value"]).status_code == 401

    cli("token", "revoke", token, "--store", sqlite_url)
    assert tab.goto("/report").status == 401
    assert "team" not in tab.content()
    context.close()
    assert token not in server.stop()[1]

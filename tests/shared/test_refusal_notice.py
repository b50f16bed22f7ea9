"""Whose refused calls the live page tells of."""

import re

from tests.shared.helpers import connect, new_token, set_budget, spend


def needed(server, token):
    """The amounts that the page says a refused call needed, and whether it says that calls are refused."""
    page = server.get("/report", token).text
    return re.findall(r"needed (\$[\d.]*\d)", page), "being refused" in page


def test_a_page_tells_only_of_calls_under_its_own_budget(serve, sqlite_url):
    set_budget(sqlite_url, "org", "1")
    for name in "ab":
        set_budget(sqlite_url, name, "10", parent="org")
    spend(connect(sqlite_url), "org", "0.99999")
    server, (org, a, b) = serve(sqlite_url), (new_token(sqlite_url, name) for name in ("org", "a", "b"))

    assert server.chat(a, messages=[{"role": "user", "content": "Count some sheep. " * 5000}]).status_code == 403
    of_a = needed(server, a)
    assert len(of_a[0]) == 1 and needed(server, org) == of_a
    assert needed(server, b) == ([], False)

    assert server.chat(b).status_code == 403
    assert needed(server, org) == needed(server, b) != of_a
    assert needed(server, a) == of_a

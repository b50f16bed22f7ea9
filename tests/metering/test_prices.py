"""The price book, and `spendgate prices`."""

import json
import subprocess
import sys
import threading
from datetime import datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from spendgate.budgets.amounts import dollars, nano_up
from spendgate.budgets.records import Rates
from spendgate.cli import main
from spendgate.cli._parser import Parser
from spendgate.cli._prices import add_price_flags, meter_from
from spendgate.metering.meter import Meter
from spendgate.metering.pricing.book import PriceBook
from spendgate.metering.pricing.entries import ListedModel, matches
from spendgate.metering.pricing.price import Price
from tests.metering.driver import charged, cost, nano, opened

SONNET = Rates(nano("3"), nano("3.75"), nano("0.3"), nano("15"))


def meter(*flags, prices=None):
    parser = Parser("test")
    add_price_flags(parser)
    return meter_from(parser.parse_args(flags), prices or {})


@pytest.mark.parametrize(
    "name",
    ["claude-sonnet-4-5", "claude-sonnet-4-5-20250929", "claude-sonnet-4-5@20250929", "Anthropic/claude-sonnet-4.5"],
)
def test_dated_snapshots_and_provider_prefixes_are_priced(name):
    assert PriceBook().rates(name) == SONNET


@pytest.mark.parametrize(
    "name",
    [
        *("claude-sonnet-4-5-turbo-max", "claude-sonnet-4-500", "claude-opus-4-10", "my-claude-sonnet-4-5"),
        *("gpt-5-nano-xl", "gemini-2.5-pro-ultra", "nobody/gpt-4o", "house-model"),
        *("whisper-1", "google/gemma-3", "github-copilot/gpt-4o"),  # Priced by the hour, or listed with no price.
    ],
)
def test_near_misses_and_empty_prices_are_not(name):
    assert PriceBook().rates(name) is None
    assert f"--price {name}=IN,OUT" in opened("chat", model=name).demand.unpriced


def test_a_model_without_an_output_rate_cannot_generate():
    assert opened("chat", model="text-embedding-3-small").demand.unpriced
    assert not opened("embeddings").demand.unpriced


def test_a_known_host_sets_the_price_and_a_free_variant_is_free():
    from genai_prices.data import providers

    router = next(provider for provider in providers if provider.id == "openrouter")
    free = next(model.id for model in router.models if model.id.endswith(":free"))
    assert PriceBook().rates(free, "https://openrouter.ai/api/v1") == Rates()
    assert PriceBook().rates("gpt-4o", "https://api.groq.com/openai/v1") is None


def test_rates_follow_the_date_and_the_time_of_day():
    def rate_at(moment, model):
        now[0] = datetime.fromisoformat(moment + "Z").timestamp()
        return book.rates(model).output

    now = [0]
    book = PriceBook(clock=lambda: now[0])
    assert rate_at("2026-12-31T23:59:59", "gemini-3.8-flash") == nano("3.75")
    assert rate_at("2027-01-01T00:00:00", "gemini-3.8-flash") == nano("7.5")
    assert rate_at("2025-03-01T16:29:59", "deepseek-chat") == 2 * rate_at("2025-03-01T16:30:00", "deepseek-chat")


def test_a_call_that_waits_across_a_price_rise_is_held_and_charged_at_the_new_rates():
    now = [datetime.fromisoformat("2026-12-31T23:58Z").timestamp()]
    call = opened("gemini", meter=Meter(PriceBook(clock=lambda: now[0])))
    assert call.worst_case(1)[0].rates.output == nano("7.5")
    reply = {"usageMetadata": {"promptTokenCount": 1000}}
    assert cost(charged(call, reply)) == nano("0.00075")
    now[0] += 300
    call.body(100)
    assert cost(charged(call, reply)) == nano("0.0015")


def test_a_numbered_release_is_priced_as_its_model():
    assert PriceBook().rates("gemini-2.0-flash-001").output == nano("0.4")


def test_a_users_price_is_complete_and_flags_win():
    priced = meter("--price", "claude-opus-5-6=1,2,0.5", prices={"Claude-Opus-5-6": Price.parse(9, 9)})
    call = opened("messages", meter=priced, model="claude-opus-5-6", speed="fast")
    usage = {"input_tokens": 1000, "output_tokens": 100, "cache_read_input_tokens": 10, "inference_geo": "us"}
    assert cost(charged(call, {"usage": usage | {"cache_creation_input_tokens": 1}})) == 1_206_250
    assert call.demand.output_rate == nano("2")


@pytest.mark.parametrize(
    ("price", "lifetime", "usd"), [("4,20", "5m", "0.5"), ("4,20", "1h", "0.8"), ("4,20,1,3", "1h", "0.3")]
)
def test_a_users_price_without_a_write_rate_does_not_hide_claudes_surcharge(price, lifetime, usd):
    priced, mark = meter("--price", f"claude-next={price}"), {"type": "ephemeral", "ttl": lifetime}
    call = opened("messages", "x" * 100_000, meter=priced, model="claude-next", cache_control=mark)
    usage = {"output_tokens": 0, "cache_creation": {f"ephemeral_{lifetime}_input_tokens": 100_000}}
    assert cost(charged(call, {"usage": usage})) == nano(usd) < call.demand.fixed_nano


def test_max_output_extends_the_table():
    assert opened("chat", meter=meter("--max-output", "House=900"), model="house").demand.requested == 900


def test_a_model_that_the_user_priced_does_not_import_the_table():
    program = """
import sys
from spendgate.metering.interface import Request
from spendgate.metering.meter import Meter
from spendgate.metering.pricing.book import PriceBook
from spendgate.metering.pricing.price import Price
meter = Meter(PriceBook({"m": Price.parse(1, 2)}))
call = meter.open(Request("openai", "", "POST", "/chat/completions", "", {}, b'{"model": "m"}'))
print(call.demand.output_rate, "genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2000000000 False\n"


def test_the_table_is_read_without_importing_its_library():
    program = """
import sys
from spendgate.metering.pricing.book import PriceBook
print(PriceBook().rates("gpt-4o").output, {"genai_prices", "pydantic", "httpx2"}.intersection(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "10000000000 set()\n"


@pytest.mark.parametrize("moment", ["2026-03-01T02:00Z", "2027-04-01T17:00Z"])
def test_every_entry_has_the_rates_that_its_library_gives(moment):
    from genai_prices.data import providers

    from spendgate.metering.pricing.table import load

    at, compared = datetime.fromisoformat(moment), 0
    for provider in providers:
        for theirs, entry in zip(provider.models, load().hosts[provider.id].models, strict=True):
            assert matches(entry["match"], theirs.id.lower()) == theirs.is_match(theirs.id)
            tariff = msgspec.convert(entry, ListedModel).tariff(at, "")
            for variant in () if tariff.complete else tariff.variants.keys() - {"priority"}:
                prices = theirs.get_prices(at, {"service_tier": variant, "speed": variant})
                for unit in ("input", "output"):
                    price = getattr(prices, f"{unit}_mtok") or 0
                    assert getattr(tariff.card(variant, 0), unit) == nano_up(Decimal(getattr(price, "base", price)))
                compared += 1
    assert compared > 2000


def test_the_command_prices_a_model_at_a_listed_host(capsys):
    assert main(["prices", "mistral-small-latest", "--base-url", "https://api.eu.mistral.ai/v1"]) == 0
    assert dollars(PriceBook().rates("mistral-small-latest").output * 110 // 100) in capsys.readouterr().out


def test_the_command_shows_rates_and_their_source(spendgate):
    shown = spendgate("prices", "claude-sonnet-4-5", "mine", "--price", "mine=0.5,2").stdout
    assert "$3.00" in shown and "prompt over 200,000" in shown and "genai-prices" in shown
    assert "$0.50" in shown and "your own price" in shown


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name a model"),
        (["house-model"], "--price house-model=IN,OUT"),
        (["m", "--price", "m=1"], "MODEL=IN,OUT"),
        (["m", "--price", "1,2"], "MODEL=IN,OUT"),
        (["m", "--price", "m=1,-2"], "the output price"),
        (["m", "--price", "m=nan,2"], "the input price"),
        (["m", "--max-output", "m=0"], "MODEL=TOKENS"),
        (["m", "--allow", "mcp"], "FEATURE=USD"),
        (["m", "--allow", "mcp=-1"], "the price of mcp"),
        (["m", "--allow", "a b=1"], "name of a feature"),
        (["m", "--base-url", "example.com"], "--base-url"),
        (["m", "--service-tier", "gold"], "--service-tier"),
    ],
)
def test_a_bad_argument_is_one_clear_line(args, message, capsys):
    assert main(["prices", *args]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def table(input_mtok):
    model = {"id": "gpt-new", "match": {"equals": "gpt-new"}, "prices": {"input_mtok": input_mtok, "output_mtok": 8}}
    return json.dumps([{"id": "openai", "name": "OpenAI", "api_pattern": "https://none", "models": [model]}]).encode()


@pytest.fixture
def source():
    """A loopback server of price tables: set `.answer`, and fetch `.url`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.answer[0])
            self.end_headers()
            self.wfile.write(server.answer[1])

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_update_is_used_by_later_runs(source, spendgate):
    source.answer = 200, table(1.75)
    assert main(["prices", "--update", "--from", source.url]) == 0
    shown = spendgate("prices", "gpt-new").stdout
    assert "$1.75" in shown and "fetched" in shown


@pytest.mark.parametrize(
    "answer", [(503, b""), (200, b"<html>"), (200, b"[]"), (200, b"{}"), (200, table(1)[:-9]), (200, table(-1))]
)
def test_a_bad_update_leaves_the_prices_as_they_were(source, answer, capsys):
    source.answer = 200, table(1.75)
    main(["prices", "--update", "--from", source.url])
    source.answer = answer
    assert main(["prices", "--update", "--from", source.url]) == 2
    assert "unchanged" in capsys.readouterr().err
    assert PriceBook().rates("gpt-new").input == nano("1.75")


def test_a_damaged_saved_table_is_named_with_the_remedy(capsys):
    from spendgate.metering.pricing.table import saved_path

    saved_path().parent.mkdir(parents=True)
    saved_path().write_text("{")
    assert main(["prices", "gpt-4o"]) == 2
    assert "delete the file" in capsys.readouterr().err

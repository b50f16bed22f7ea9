"""Calls that are charged a fixed price: a path that `--allow` admits, Codex's search, and uploads at no charge."""

from collections.abc import Mapping

from spendgate.budgets.admission import Demand
from spendgate.budgets.records import ASSUMED, STORAGE, Line, Outcome
from spendgate.metering import bodies
from spendgate.metering.failures import failed_call
from spendgate.metering.interface import ReplyReader, Request
from spendgate.metering.pricing.tariffs import SEARCH_NANO
from spendgate.metering.replies import ErrorReader, UnreadReader, with_request_id

CODEX_SEARCH = "alpha/search"


class FlatPriceCall:
    """A `ModelCall` whose request and reply pass unread. `name` stands in the place of a model's."""

    label = ""
    streamed = False
    offers_tools = False

    def __init__(self, request: Request, name: str, nano_usd: int, *, assumed: bool = False) -> None:
        self.model = name
        self.demand = Demand(nano_usd, 0, 0, requested=0, outputs=0, minimum=0, model_calls=int(name != STORAGE))
        self._body, self._billed_errors = request.body, request.quirks.billed_errors
        self._lines = (Line(name, fee_nano=nano_usd),)
        self._outcome = ASSUMED if assumed else Outcome("settled", self._lines)

    def worst_case(self, limit: int) -> tuple[Line, ...]:
        return self._lines

    def recall(self) -> bool:
        return False

    def count_request(self) -> None:
        return None

    def counted(self, status: int, body: bytes) -> None:
        """It asks for no count."""

    def economise(self) -> bool:
        return False

    def body(self, limit: int | None) -> bytes:
        return self._body

    def amend(self, status: int, body: bytes) -> bool:
        return False

    def reader(self, status: int, headers: Mapping[str, str], limit: int | None) -> ReplyReader:
        if 200 <= status < 300:
            return UnreadReader(with_request_id(self._outcome, headers))
        return ErrorReader(
            lambda body: with_request_id(failed_call(status, body, (408, 499), self._billed_errors), headers)
        )


def codex_search(request: Request) -> FlatPriceCall:
    """OpenAI lists no price for this endpoint, and it reports no usage, so each query is assumed to be a web search."""
    commands = bodies.setting(bodies.parse(request.body), "commands")
    queries = sum(len(bodies.entries(commands, name)) for name in ("search_query", "image_query"))
    return FlatPriceCall(request, CODEX_SEARCH, max(1, queries) * SEARCH_NANO, assumed=True)

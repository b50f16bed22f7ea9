"""What has no bound or no price: the words of its refusal, and the names that `--allow` admits it by."""

import re
from collections.abc import Iterable

from spendgate.budgets.amounts import nano_up, parse_usd
from spendgate.errors import UsageError
from spendgate.metering.models import traits
from spendgate.metering.quirks import Quirks

MAX_FEATURE_LENGTH = 80
MAX_FEATURE_USD = 1_000_000
UNSEEN_INPUT = "unseen_input"  # The feature of sending a file or stored input to a model whose window is not known.

_FEATURE = re.compile(r"[a-z][a-z0-9_:.-]*(/[a-z][a-z0-9_:.-]*)*")
# No segment starts with a dot or holds `%` or `;`, so no server can resolve the path to another one.
_PLAIN_PATH = re.compile(r"(/[A-Za-z0-9][A-Za-z0-9_.@:-]*)+")
_VERSION_OR_ID = re.compile(r".*\d.*")


def feature_name(text: str) -> str:
    """One name for `codeExecution` and `code_execution_20250825`. Empty if the text cannot be a name."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text.strip()[: MAX_FEATURE_LENGTH + 1]).lower()
    name = re.sub(r"^/?(v\d\w*/)?|_20\d\d_?\d\d_?\d\d$|/$", "", name)
    name = "mcp" if name in ("mcp_server", "mcp_servers", "mcp_toolset") else name
    return name if len(name) <= MAX_FEATURE_LENGTH and _FEATURE.fullmatch(name) else ""


def path_features(path: str) -> list[str]:
    """The names that cover a path, most exact first: `images/edits`, then `images`. Versions and ids are left out."""
    if len(path) > 1024 or not _PLAIN_PATH.fullmatch(path):
        return []
    last = path.rpartition("/")[2]
    if ":" in last:  # Google names the action after the resource.
        segments = [last.rpartition(":")[2]]
    else:
        segments = [segment for segment in path[1:].split("/") if not _VERSION_OR_ID.fullmatch(segment)]
    names = (feature_name("/".join(segments[:length])) for length in range(len(segments), 0, -1))
    return [name for name in names if name]


def allowed_prices(given: Iterable[tuple[object, object]]) -> dict[str, int]:
    """Nano-dollars a call, by feature, from what the user wrote."""
    prices = {}
    for feature, usd in given:
        if not isinstance(feature, str) or not (name := feature_name(feature)):
            raise UsageError(
                f"{feature!r} cannot be the name of a feature; use the one that the refusal gives, "
                "such as code_execution or images/generations"
            )
        price = parse_usd(usd, f"the price of {name}")
        if price > MAX_FEATURE_USD:
            raise UsageError(f"the price of {name} is in dollars a call, and at most {MAX_FEATURE_USD}")
        prices[name] = nano_up(price)
    return prices


def how_to_allow(feature: str) -> str:
    return f"admit it at a price a call with `--allow {feature}=USD`"


def no_bound_text(what: str, remedy: str, feature: str) -> str:
    remedies = f"{remedy}, {how_to_allow(feature)}" if feature else remedy
    return f"the cost of {what} cannot be bounded. {remedies}, or cap the run by calls or time instead"


def no_price_text(what: str, model: str, quirks: Quirks, feature: str) -> str:
    give = f"in dollars per million tokens, with `--price {model}=IN,OUT` or under `prices`"
    remedy = f"Fetch newer prices with `spendgate prices --update`, or give one {give}"
    if traits(model).open_weight and not quirks.price_list:
        remedy = f"Each host of an open-weight model sets its own price: give this one's {give}"
    if feature:
        remedy += f", or {how_to_allow(feature)}"
    advice = quirks.unpriced_advice and f". {quirks.unpriced_advice}"
    return f"{what} has no known price, so its cost cannot be capped. {remedy}{advice}"

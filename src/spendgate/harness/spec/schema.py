"""The shape of each document, and errors that name the path, file and line of every invalid value."""

from datetime import timedelta
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from spendgate.budgets.amounts import Limits, parse_count, parse_usd
from spendgate.budgets.durations import parse_duration
from spendgate.errors import SpecError
from spendgate.harness.spec.documents import SpecNode
from spendgate.harness.spec.versions import SEMVER
from spendgate.metering.pricing.price import Price

MAX_PROBLEMS = 20

Duration = Annotated[timedelta, PlainValidator(parse_duration)]
Usd = Annotated[Decimal, PlainValidator(lambda value: parse_usd(value, "it"))]
Count = Annotated[int, PlainValidator(lambda value: parse_count(value, "it"))]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Version = Annotated[str, Field(pattern=SEMVER)]
Risk = Literal["low", "medium", "high", "critical"]
Band = Literal["baseline", "platform", "app", "task"]
FailMode = Literal["closed", "open"]
OnTimeout = Literal["escalate", "reject"]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, value: object) -> object:
        """Null is what is left of a section or list whose every line is commented out."""
        if not isinstance(value, dict):
            return {} if value is None else value
        collections = {name for name, field in cls.model_fields.items() if field.default in ([], {})}
        return {key: item for key, item in value.items() if item is not None or key not in collections}


class Open(Strict):
    """Selects an implementation, which checks the keys left over."""

    model_config = ConfigDict(extra="allow")


class Metadata(Strict):
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9._-]*$")
    owner: str | None = None
    description: str | None = None
    version: Version | None = None
    risk_tier: str = "internal"


class RunBudget(Strict):
    max_usd: Usd | None = None
    max_tokens: Count | None = None
    max_model_calls: Count | None = None
    max_tool_calls: Count | None = None
    deadline: Duration | None = None

    @property
    def limits(self) -> Limits:
        return Limits._make(getattr(self, name) for name in Limits._fields)


class TaskBudget(RunBudget):
    overridable: list[Literal["max_usd", "max_tokens", "max_model_calls", "max_tool_calls", "deadline"]] = []


class Budgets(Strict):
    per_run: RunBudget = Field(default_factory=RunBudget)


class PriceEntry(Strict):
    input_per_mtok: Usd
    output_per_mtok: Usd
    cache_read_per_mtok: Usd | None = None
    cache_write_per_mtok: Usd | None = None

    @property
    def price(self) -> Price:
        return Price.parse(
            self.input_per_mtok, self.output_per_mtok, self.cache_read_per_mtok, self.cache_write_per_mtok
        )

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        _ = self.price
        return self


class Models(Open):
    provider: str | None = None
    default: str | None = None
    aliases: dict[str, str] = {}
    allowed_aliases: list[str] | None = None
    prices: dict[str, PriceEntry] = {}


class RunnerChoice(Open):
    use: str = "direct"


class TaskApprovals(Strict):
    tools: list[str] = []
    approver_role: str | None = None
    timeout: Duration | None = None
    on_timeout: OnTimeout | None = None


class TaskSpec(Strict):
    runner: RunnerChoice = Field(default_factory=RunnerChoice)
    model: str | None = None
    prompt: str | None = None
    input: str | None = None
    output: str | None = None
    tools: list[str] = []
    budget: TaskBudget = Field(default_factory=TaskBudget)
    approvals: TaskApprovals = Field(default_factory=TaskApprovals)
    version: str = "1.0.0"
    description: str | None = None


class Prompts(Strict):
    dir: str = "prompts"


class RuleSpec(Strict):
    id: str
    when: str
    message: str


class Validation(Strict):
    max_repairs: Count = 1
    on_failure: Literal["block", "escalate"] = "block"
    rules: list[RuleSpec] = []


class Tools(Strict):
    manifests: Names = []
    require_manifest: bool = True
    max_output_bytes: int = Field(default=20_000, gt=0)
    approval_by_risk: dict[Risk, Literal["required", "none"]] = {}


class Approvals(Strict):
    use: Literal["memory", "callback"] = "memory"
    handler: str | None = None
    timeout: Duration = timedelta(hours=24)
    on_timeout: OnTimeout = "escalate"
    approver_role: str | None = None
    grant_scope: Literal["call", "run"] = "call"

    @model_validator(mode="after")
    def _handler_is_used(self) -> Self:
        if self.handler and "use" not in self.model_fields_set:  # An overlay may turn it off with `use: memory`.
            raise ValueError("`handler` is called only with `use: callback`; add that, or remove it")
        return self


class State(Strict):
    use: Literal["memory", "sqlite"] = "memory"
    path: str = ".harness/state.db"

    @model_validator(mode="after")
    def _path_is_used(self) -> Self:
        if self.model_fields_set == {"path"}:
            raise ValueError("`path` is written only with `use: sqlite`; add that, or remove it")
        return self


class MiddlewareItem(Open):
    id: str
    use: str
    band: Band | None = None
    hooks: list[str] | None = None
    fail_mode: FailMode | None = None
    timeout: Duration | None = None
    enabled: bool = True


class Plugins(Strict):
    local: Names = []


class Spec(Strict):
    """Every layer, merged."""

    metadata: Metadata
    models: Models = Field(default_factory=Models)
    budgets: Budgets = Field(default_factory=Budgets)
    tasks: dict[str, TaskSpec] = {}
    prompts: Prompts = Field(default_factory=Prompts)
    validation: Validation = Field(default_factory=Validation)
    tools: Tools = Field(default_factory=Tools)
    approvals: Approvals = Field(default_factory=Approvals)
    state: State = Field(default_factory=State)
    middleware: list[MiddlewareItem] = []
    plugins: Plugins = Field(default_factory=Plugins)


class AppHeader(Strict):
    apiVersion: Literal["harnessweaver/v1"]
    kind: Literal["Harness"]
    metadata: Metadata
    extends: Names = []


class Range(Strict):
    min: Any = None
    max: Any = None


class ProfileHeader(Strict):
    apiVersion: Literal["harnessweaver/v1"]
    kind: Literal["Profile"]
    metadata: Metadata
    extends: Names = []
    locks: Names = []
    bounds: dict[str, Range] = {}


class OverlayHeader(Strict):
    apiVersion: Literal["harnessweaver/v1"] | None = None
    kind: Literal["Overlay"] | None = None


SECTIONS = frozenset(Spec.model_fields) - {"metadata"}

# HarnessWeaver has these. Ignoring one would drop a safeguard that its author counts on.
UNSUPPORTED = frozenset(
    {"guardrails", "policy", "routing", "context", "memory", "evals", "observability", "sidecar", "require_level"}
    | {"trifecta", "judge", "record", "allow", "definition_digest", "tenants", "rate_limit", "data_access", "egress"}
    | {"scopes", "sandbox", "code_arg", "limits", "server", "url", "headers_env", "fallbacks"}
    | {"hold_stream", "stream_max_tokens"}
)

M = TypeVar("M", bound=BaseModel)


def check(model: type[M], data: object, root: SpecNode, at: tuple[str | int, ...] = ()) -> M:
    """Validate `data`, which stands at `at` below `root`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [root.problem((*at, *found["loc"]), _explain(model, found)) for found in error.errors()]
    if len(problems) > MAX_PROBLEMS:
        problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more"]
    raise SpecError("invalid spec:\n  " + "\n  ".join(problems), {"problems": problems})


def inner_model(annotation: Any) -> type[BaseModel] | None:
    """The model that a field holds, alone or in a list or map."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(inner_model, get_args(annotation))), None)


def _explain(model: type[BaseModel], found: Any) -> str:
    if found["type"] == "extra_forbidden":
        return _unknown_key(model, found["loc"])
    if found["type"] == "missing":
        return "this key is required"
    if found["type"] in ("model_type", "dict_type"):
        return "it must be a mapping of `key: value` lines"
    if found["type"] == "string_type" and isinstance(found["input"], int | float):
        return "it must be text; put it in quotes"
    return str(found["msg"]).removeprefix("Value error, ").replace("Input should", "it should")


def _unknown_key(model: type[BaseModel], location: tuple[Any, ...]) -> str:
    *parents, key = location
    if key in UNSUPPORTED:
        return f"spendgate does not implement HarnessWeaver's `{key}`, and will not ignore it; remove it"
    for parent in parents:
        if field := model.model_fields.get(parent):
            model = inner_model(field.annotation) or model
    known = sorted({*model.model_fields, *(SECTIONS if model.__name__.endswith("Header") else ())})
    if close := get_close_matches(str(key), known, 1):
        return f"unknown key; did you mean {close[0]}?"
    return f"unknown key; the keys here are {', '.join(known)}" if known else "unknown key; there are no settings here"

"""What middleware is shown at each hook, and what it can answer."""

from typing import Any

from spendgate.errors import ErrorInfo
from spendgate.harness.values import (
    ApprovalRequest,
    Decision,
    ModelRequest,
    ModelResponse,
    RunStatus,
    ToolCall,
    ToolDefinition,
    ToolResult,
    Usage,
    Value,
)

HOOKS = (
    "run.start",
    "input.before",
    "model.before",
    "model.after",
    "tool.before",
    "tool.after",
    "output.before",
    "approval.resolved",
    "run.error",
    "run.end",
)
NEVER_FIRED = ("stream.chunk", "route.decide", "context.after")  # HarnessWeaver's, for parts that we do not have.


class RunStartEvent(Value, frozen=True):
    task: str | None
    input: Any


class InputEvent(Value, frozen=True):
    input: Any


class ModelRequestEvent(Value, frozen=True):
    request: ModelRequest


class ModelResponseEvent(Value, frozen=True):
    request: ModelRequest
    response: ModelResponse


class ToolCallEvent(Value, frozen=True):
    call: ToolCall
    tool: ToolDefinition
    approval: Decision | None = None


class ToolResultEvent(Value, frozen=True):
    call: ToolCall
    tool: ToolDefinition
    result: ToolResult


class OutputEvent(Value, frozen=True):
    output: Any
    attempt: int
    schema_name: str | None
    approval: Decision | None = None


class ApprovalEvent(Value, frozen=True):
    request: ApprovalRequest
    decision: Decision


class RunErrorEvent(Value, frozen=True):
    error: ErrorInfo


class RunEndEvent(Value, frozen=True):
    status: RunStatus
    output: Any
    error: ErrorInfo | None
    usage: Usage
    cost_usd: float | None


class Continue(Value, frozen=True):
    modified: Any = None


class Retry(Value, frozen=True):
    reason: str


class Escalate(Value, frozen=True):
    reason: str
    to: str | None = None


class Suspend(Value, frozen=True):
    reason: str
    approver_role: str | None = None


class Block(Value, frozen=True):
    reason: str
    code: str = "blocked"


Answer = Continue | Retry | Escalate | Suspend | Block
STRENGTH = {Continue: 0, Retry: 1, Escalate: 2, Suspend: 3, Block: 4}

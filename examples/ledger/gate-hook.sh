#!/bin/sh
# A Claude Code PreToolUse hook: enters the tool call in the ledger given as $1, or stops the agent.
# Claude Code runs the tool when a hook merely fails, so every outcome but an admission must become a denial.
spendgate gate "$1" --append Step=tool Model= InputTok=0 OutputTok=0 InCostPerM=0 OutCostPerM=0 \
    ModelCalls=0 ToolCalls=1 >&2 && exit 0

# "deny" stops this tool. "continue": false stops the paid model call that would follow.
cat <<'JSON'
{
  "continue": false,
  "stopReason": "spendgate: the ledger is exhausted or cannot be verified",
  "hookSpecificOutput": {
    "hookEventName": "PreToolUse",
    "permissionDecision": "deny",
    "permissionDecisionReason": "spendgate: the ledger is exhausted or cannot be verified"
  }
}
JSON

from pathlib import Path

from pydantic_ai import Agent, ModelMessage, ModelResponse, ModelRetry, ToolCallPart, UsageLimits
from pydantic_ai.models.function import AgentInfo, FunctionModel

from benchmarks.repair.task import CHANGE, Review, print_median_ms


async def model(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    review = {
        "area": "payments",
        "risk": 1 if len(messages) == 1 else 4,
        "reason": "It changes how refunds are rounded.",
    }
    return ModelResponse([ToolCallPart(info.output_tools[0].name, review)])


prompt = (Path(__file__).with_name("prompts") / "review@1.md").read_text()
agent = Agent(FunctionModel(model), instructions=prompt, output_type=Review)


@agent.output_validator
async def payments_are_risky(review: Review) -> Review:
    if review.area == "payments" and review.risk < 3:
        raise ModelRetry("a change to payments has a risk of 3 or more")
    return review


async def run() -> int:
    return (await agent.run(CHANGE.model_dump_json(), usage_limits=UsageLimits(request_limit=3))).output.risk


print_median_ms(run)

"""The `agent` section of a config."""

from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from misstep.types.tools import Detail

PERSONA = "Check the log against the goal. Give evidence, verdict, step, cause, next and advice."
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Format(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    PLAN = "plan"
    PLAN_V1 = "plan-v1"
    """This keeps the plan format's first prompts: no system prompt, and results cut by characters."""


class ReviewTime(StrEnum):
    """This says when the critic looks."""

    AFTER = "after"
    BEFORE = "before"
    """It also sees each call with side effects before that runs."""
    AUTO = "auto"
    """Training teaches both, and the bundle takes the one that did better on dev tasks."""


def planner_alone(form: Format) -> str:
    """Name the strategy in which the planner goes on from an error with no critic."""
    return "react" if form is Format.NATIVE else "plan_solve"


class AgentSettings(BaseModel):
    """These are the budgets and prompt settings. A bundle keeps them, so that it runs as it was trained."""

    model_config = ConfigDict(extra="forbid")

    max_attempts: PositiveInt = 3
    max_tokens: PositiveInt | None = None
    max_cost: PositiveFloat | None = None
    max_seconds: PositiveFloat | None = None
    input_price: Price = 0.0
    output_price: Price = 0.0
    max_plan_steps: PositiveInt = 12
    max_turns: PositiveInt | None = None
    max_plan_tokens: PositiveInt = 256
    max_reflection_tokens: PositiveInt = 160
    max_prompt_tokens: PositiveInt | None = None
    max_result_chars: PositiveInt | None = None
    max_tools: PositiveInt | None = None
    tool_timeout: PositiveFloat = 30.0
    tool_detail: Detail = "summaries"
    align_arguments: bool = True
    constrained: bool = False
    milestones: bool = False
    review: ReviewTime = ReviewTime.AFTER
    checklist_first: bool = True
    trace_values: bool = False
    critic_persona: str = PERSONA
    critic_criteria: list[str] = []
    step_retries: NonNegativeInt = 1
    max_lessons: PositiveInt = 3
    lesson_window: PositiveInt = 1000
    search_nodes: PositiveInt = 8
    search_width: PositiveInt = 3

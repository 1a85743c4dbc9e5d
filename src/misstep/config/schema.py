"""Every config key, with its default. docs/config.md says what each one does."""

from operator import not_
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from misstep.types.settings import AgentSettings, Format, Price

NO_TOOLS, MCP, OPENAPI, LOGS = BUILT_IN_ENVS = "none", "mcp", "openapi", "logs"
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Control = Literal[
    "first_attempt", "blind_retry", "no_critic", "untrained_critic", "shuffled_advice", "supervised_only"
]
RemoteRole = Literal[
    "planner", "critic", "solver", "router", "final_critic", "large_planner", "large_critic", "user"
]
OptimiserName = Literal["whitened_muon", "muon", "adamw"]
Rate = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^@?\s]+$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Sources = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Runtime(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    prefix_tree: bool = True
    tree_tokens: PositiveInt = 1024
    activation_checkpointing: bool = False
    flex_attention: bool = True
    cache_mb: PositiveInt | None = None
    max_context: PositiveInt | None = None
    concurrency: PositiveInt = 64


class Faults(Section):
    timeout: Rate = 0.0
    rate_limit: Rate = 0.0
    transient: Rate = 0.0
    lasting: Rate = 0.0
    empty: Rate = 0.0
    stale: Rate = 0.0

    @property
    def enabled(self) -> bool:
        return any(self.model_dump().values())

    @model_validator(mode="after")
    def _one_to_a_call(self) -> "Faults":
        if sum(self.model_dump(exclude={"lasting"}).values()) > 1 + 1e-9:
            raise ValueError(
                "a call meets one fault at most, so lower the rates until they add up to 1 or less"
            )
        return self


class Lora(Section):
    r: PositiveInt = 16
    alpha: PositiveInt = 32
    target_modules: str | list[str] = "all-linear"


class WarmStart(Section):
    learning_rate: Positive | None = None
    batch_size: PositiveInt = 8
    critic_batch_size: PositiveInt = 12
    epochs: NonNegativeInt | None = None
    repair_examples: NonNegativeInt = 32
    rehearsal_examples: NonNegativeInt = 96
    critic_examples: NonNegativeInt | None = None
    checklist_examples: NonNegativeInt = 320
    deciding_weight: Positive = 5.0
    episodes: list[str] = []


class Train(Section):
    max_steps: NonNegativeInt = 20
    max_minutes: Positive | None = None
    patience: PositiveInt | None = None
    save_steps: PositiveInt = 8
    eval_steps: PositiveInt | None = None
    kl_steps: PositiveInt = 8
    tasks_per_step: PositiveInt = 14
    num_generations: int = Field(default=3, ge=2)
    resamples: NonNegativeInt = 1
    credit: Literal["steps", "outcome", "none"] = "steps"
    critic_steps: PositiveInt = 5
    critic_groups: NonNegativeInt = 4
    critic_generations: int = Field(default=4, ge=2)
    lesson_weight: NonNegative = 3.0
    max_edits: NonNegativeInt = 96
    failure_lessons: NonNegativeInt = 4
    broken_share: Rate = 0.0
    teacher_budget: NonNegative = 0.0
    optimiser: OptimiserName = "whitened_muon"
    learning_rate: Positive | None = None
    critic_learning_rate: NonNegative | None = None
    temperature: Positive = 1.0
    beta: NonNegative = 0.0
    max_grad_norm: Positive = 1.0

    @model_validator(mode="after")
    def _something_trains(self) -> "Train":
        if self.credit == "none" and not self.lesson_weight:
            raise ValueError("`credit: none` and `lesson_weight: 0` leave RL nothing to train. Drop one")
        return self


class Eval(Section):
    max_tasks: PositiveInt | None = None
    max_base_tasks: PositiveInt | None = None
    max_dev_tasks: NonNegativeInt = 64
    extra_arms: list[Literal["planner_only", "critic_only"]] = []
    controls: list[Control] = ["first_attempt", "blind_retry", "untrained_critic", "shuffled_advice"]
    broken_plans: NonNegativeInt = 32
    repair_samples: NonNegativeInt = 5


class Columns(Section):
    goal: str = "goal"
    id: str = "id"
    setup: str | list[str] = "setup"
    solution: str = "solution"
    answer: str = "answer"
    tools: str = "tools"
    followups: str = "followups"
    tags: str = "tags"
    system: str = "system"
    messages: str = "messages"
    user: str = "user"
    ignore: list[str] = []


class Mcp(Section):
    command: str | list[str] | None = None
    cwd: str | None = None
    env: list[Variable] = []
    url: Url | None = None
    api_key_env: Variable | None = None
    reset_tool: str | None = None
    state_tool: str | None = None
    allow_side_effects: bool = False
    restart_seconds: NonNegative = 60.0

    @model_validator(mode="after")
    def _one_transport(self) -> "Mcp":
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a `command` that starts the server, or its `url`")
        return self


class Server(Section):
    url: Url
    api_key_env: Variable | None = None


class OpenApi(Server):
    document: str
    api_key_header: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    operations: list[str] | None = None


class Vllm(Server):
    adapter_dir: str | None = None
    timeout: Positive = 300.0
    restart_seconds: NonNegative = 600.0


class Endpoint(Server):
    model: str
    timeout: Positive = 60.0
    retries: NonNegativeInt = 3
    concurrency: PositiveInt = 8


class RoleEndpoint(Endpoint):
    url: Url = Field(default="", exclude_if=not_)
    logs: Sources = []
    input_price: Price = 0.0
    output_price: Price = 0.0
    context: PositiveInt = 32_000
    trained: bool = False
    extra_body: dict[str, Any] = {}


class Hierarchy(Section):
    target: Rate | None = None
    budget: Positive | None = None
    unfamiliar: Rate = 0.05
    screen: bool = False
    router: bool = False
    executors: dict[str, str] = {}

    @model_validator(mode="after")
    def _one_aim(self) -> "Hierarchy":
        if self.target is not None and self.budget is not None:
            raise ValueError("give a `target` or a `budget`, not both")
        if taken := {"direct", "small", "large"} & self.executors.keys():
            raise ValueError(f"`{min(taken)}` is a built-in route, so give that executor another name")
        return self


class Memory(Section):
    path: str | None = None
    share_test_lessons: bool = False


class JudgeSettings(Endpoint):
    criteria: list[str] = []
    cache: str | None = None


class Reward(Section):
    weight: float = Field(default=1.0, allow_inf_nan=False)
    function: str | None = None
    role: Literal["planner", "critic"] = "planner"

    @model_validator(mode="before")
    @classmethod
    def _bare_weight(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Reward) else {"weight": value}


class Serve(Section):
    api_key_env: Variable | None = None
    max_body_bytes: PositiveInt = 4_000_000
    max_queue: PositiveInt = 256
    record: str | None = None
    jobs: str = "misstep-jobs.sqlite"
    max_jobs: PositiveInt = 10_000
    workers: NonNegativeInt = 16
    lease_seconds: Positive = 30.0
    webhook_hosts: list[str] = []
    webhook_secret_env: Variable = "MISSTEP_WEBHOOK_SECRET"


class Wandb(Section):
    project: str = "misstep"
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    episodes: bool = False


class Config(Section):
    model: str
    revision: str | None = None
    env: str
    tasks: str | None = None
    logs: Sources = []
    dev_tasks: str | None = None
    eval_tasks: str | None = None
    columns: Columns = Columns()
    mcp: Mcp | None = None
    openapi: OpenApi | None = None
    allow_code: bool = False
    allow_side_effects: bool = False
    checker: str | None = None
    judge: JudgeSettings | None = None
    pass_score: Annotated[float, Field(gt=0, le=1)] = 1.0
    system: str = ""
    format: Format = Format.AUTO
    strategy: str = "reflect"
    seed: int = Field(default=0, ge=0, lt=2**32)
    output_dir: str | None = None
    agent: AgentSettings = AgentSettings()
    roles: dict[RemoteRole, RoleEndpoint] = {}
    hierarchy: Hierarchy = Hierarchy()
    memory: Memory = Memory()
    faults: Faults = Faults()
    rewards: dict[str, Reward] = {}
    lora: Lora = Lora()
    warm_start: WarmStart = WarmStart()
    train: Train = Train()
    eval: Eval = Eval()
    runtime: Runtime = Runtime()
    vllm: Vllm | None = None
    wandb: Wandb = Wandb()
    serve: Serve = Serve()

"""Choosing a run's format from the model's chat template, without loading its weights."""

import importlib.util
from functools import lru_cache

from misstep.backends.chat import Chat
from misstep.config.schema import Config
from misstep.core.errors import UserError
from misstep.core.values import one_line, shorten
from misstep.types.episode import PLANNER
from misstep.types.settings import Format, planner_alone

NEED_REFERENCES = ("plan_solve", "rewoo")
NATIVE_REPLY_TOKENS = 512


class ModelNotFound(UserError):
    """The model's tokenizer or config could not be loaded."""


def settle_format(config: Config) -> None:
    """Replace `auto` in the config, and refuse a native format that the model or strategy cannot have."""
    if config.format is Format.AUTO:
        is_plan = config.strategy in NEED_REFERENCES or PLANNER in config.roles or why_not_native(config)
        config.format = Format.PLAN if is_plan else Format.NATIVE
    elif config.format is Format.NATIVE and config.strategy in NEED_REFERENCES:
        raise UserError(
            f"`strategy` is `{config.strategy}`, whose plans refer to results that are still to come, and "
            "`format: native` has no such references. Set strategy=react, or format=plan."
        )
    elif config.format is Format.NATIVE and PLANNER not in config.roles and (why := why_not_native(config)):
        raise UserError(
            f"`format` is native, but {config.model} cannot call tools: {why}. Set format=plan, or choose a "
            "model whose template has tools, such as ibm-granite/granite-4.0-350m."
        )
    defaults = {"tool_detail": "full", "max_plan_tokens": NATIVE_REPLY_TOKENS}
    for key in defaults.keys() - config.agent.model_fields_set if config.format is Format.NATIVE else ():
        setattr(config.agent, key, defaults[key])


def why_not_native(config: Config) -> str:
    """Return the reason why the model has no native format, or nothing if it has one."""
    try:
        _ = load_chat(config.model, config.revision)[0].template
    except ValueError as error:
        return str(error)
    return ""


@lru_cache(maxsize=4)
def load_chat(name: str, revision: str | None) -> tuple[Chat, int]:
    """Load the model's tokenizer, and the length of its context."""
    import transformers  # It takes seconds to import.

    transformers.logging.set_verbosity_error()
    try:
        settings = transformers.AutoConfig.from_pretrained(name, revision=revision).get_text_config()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    except Exception as error:  # The Hub client and the JSON readers each raise their own kinds.
        raise ModelNotFound(
            f"`model`: cannot load `{name}` ({shorten(one_line(str(error)), 160)}). Give a causal language "
            "model's Hugging Face name, such as ibm-granite/granite-4.0-350m, or a local folder."
        ) from None
    return Chat(tokenizer), getattr(settings, "max_position_embeddings", 2048)


def untrained_config(config: Config) -> Config:
    """Set the agent up as suits the base model best: in its own format, with whole schemas and no critic."""
    has_tools = PLANNER not in config.roles and not why_not_native(config)
    uses_native = config.format is Format.NATIVE or has_tools
    agent = config.agent.model_copy(update={"tool_detail": "full", "milestones": False})
    agent.constrained = not uses_native and can_constrain()
    if uses_native and config.format is not Format.NATIVE:
        agent.max_plan_tokens = max(agent.max_plan_tokens, NATIVE_REPLY_TOKENS)
    form = Format.NATIVE if uses_native else Format.PLAN
    return config.model_copy(update={"format": form, "strategy": planner_alone(form), "agent": agent})


def can_constrain() -> bool:
    return importlib.util.find_spec("llguidance") is not None

"""From the config's `env` to something that opens environments."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

from misstep import plugins
from misstep.config.schema import LOGS, MCP, NO_TOOLS, OPENAPI, Config
from misstep.core.errors import UserError
from misstep.core.extras import require
from misstep.envs.classes import Environments
from misstep.envs.frameworks import is_framework_tool
from misstep.envs.logged import Logged, catalogue
from misstep.envs.methods import RESERVED, framework_tools, public_methods
from misstep.envs.modules import Functions, Source

LISTING = {"list_tools", "call_tool"}


def load_environments(config: Config, key: str = "env", repeats: bool = True) -> Environments:
    """Load the config's environment. `repeats` means many calls, as in training, and not one real goal."""
    factory: Callable[[], Any]
    name = ""
    for kind in (MCP, OPENAPI):
        if getattr(config, kind) and config.env != kind and repeats:
            raise UserError(f"`{kind}` is set, but `{key}` is not `{kind}`. Set that, or remove the section.")
    if config.env == NO_TOOLS:
        factory = object
    elif config.env == MCP:
        factory, name = _mcp(config, repeats), "the MCP server"
    elif config.env == OPENAPI:
        factory, name = _openapi(config, repeats), "the API"
    elif config.env == LOGS:
        if not repeats:
            raise UserError(f"`{key}` is `logs`, which runs nothing. Name your real tools.")
        files = filter(None, (config.tasks, *config.logs, config.dev_tasks, config.eval_tasks))
        factory, name = partial(Logged, catalogue(files)), "the logs"
    elif plugins.is_module(config.env):
        source = Source(plugins.load_module(config.env, key))
        factory, name = partial(Functions, source), source.path.name
    else:
        factory = plugins.load(config.env, key)
    environments = _opener(factory, name, config)
    is_allowed = config.allow_side_effects or bool(config.mcp and config.mcp.allow_side_effects)
    environments.is_live, environments.must_rebuild = not repeats, repeats and not is_allowed
    environments.is_rebuilt = config.env not in (MCP, OPENAPI) or bool(
        config.env == MCP and config.mcp and config.mcp.reset_tool
    )
    return environments


def environments_of(tools: Any, config: Config) -> Environments:
    """Wrap the tools that a program hands over. Functions and objects are live, so never reset or closed."""
    if isinstance(tools, str):
        return load_environments(config.model_copy(update={"env": tools}), "tools", repeats=False)
    if isinstance(tools, type):
        return _opener(tools, "", config)
    if is_framework_tool(tools):
        tools = [tools]
    if isinstance(tools, list | tuple):
        natives = {f"tool {index}": item for index, item in enumerate(tools) if is_framework_tool(item)}
        functions = [item for item in tools if not is_framework_tool(item)]
        if not all(callable(item) and getattr(item, "__name__", "").isidentifier() for item in functions):
            raise UserError(
                "`tools` holds something that is not a named function, a LangChain tool or an Agents SDK "
                "function tool. Define each with `def`."
            )
        members = {function.__name__: function for function in functions}
    else:
        natives = framework_tools(tools)
        names = ["list_tools", "call_tool"] if hasattr(tools, "list_tools") else public_methods(type(tools))
        members = {name: getattr(tools, name) for name in names if name not in RESERVED - LISTING}
    methods = {name: staticmethod(function) for name, function in members.items()}
    return _opener(type("tools", (), methods | natives), "", config)


def _opener(factory: Callable[[], Any], name: str, config: Config) -> Environments:
    # A log is graded on the arguments as they were written.
    align = config.agent.align_arguments and config.env != LOGS
    environments = Environments(factory, config.agent.tool_timeout, align)
    environments.name, environments.is_live = name or environments.name, True
    environments.allows_code, environments.keeps_time = config.allow_code, config.env in (MCP, OPENAPI)
    return environments


def _mcp(config: Config, repeats: bool) -> Callable[[], Any]:
    if not config.mcp:
        raise UserError("`env` is `mcp`, so set `mcp.command` or `mcp.url`.")
    require("mcp")
    from misstep.envs import mcp_sessions  # The SDK takes a second to import.

    server = mcp_sessions.shared_server(config.mcp, config.agent.tool_timeout)
    if repeats and not config.allow_side_effects:
        server.check_repeatable()
    return partial(mcp_sessions.Session, server)


def _openapi(config: Config, repeats: bool) -> Callable[[], Any]:
    if not config.openapi:
        raise UserError("`env` is `openapi`, so set `openapi.document` and `openapi.url`.")
    require("openapi")
    from misstep.envs import openapi  # The library takes a second to import.

    service = openapi.Service(config.openapi, config.agent.tool_timeout)
    if repeats and not config.allow_side_effects:
        service.check_repeatable()
    return partial(openapi.Session, service)


def setup_hints(environments: Environments) -> dict[str, Any]:
    """Return the types that `reset` asks for, by argument, where they can be read without making one."""
    factory = environments.factory
    is_module = isinstance(factory, partial) and factory.func is Functions
    owner: Any = factory.args[0].module if isinstance(factory, partial) and is_module else factory
    try:
        return get_type_hints(owner.reset)
    except (AttributeError, NameError, TypeError):
        return {}

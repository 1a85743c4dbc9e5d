"""Tools written for LangChain or the OpenAI Agents SDK, recognised by shape so that neither is required."""

import copy
import importlib
import inspect
import json
import uuid
from collections.abc import Callable
from typing import Any

from misstep.core.errors import UserError
from misstep.envs.alignment import check_arguments
from misstep.envs.schema import Method, documented, finished, inlined
from misstep.types.tools import MARKS, Tool

ERROR_HANDLERS = ("handle_tool_error", "handle_validation_error")
RUNNER_GUARDS = ("needs_approval", "tool_input_guardrails", "tool_output_guardrails")


class FrameworkTool(Method):
    """This describes the tool that an environment holds as `attribute`, and calls it in its framework."""

    def __init__(self, attribute: str, native: Any) -> None:
        self._attribute, self.definition = attribute, definition(native)
        schema = _langchain_schema(native) if _is_langchain(native) else _agents_schema(native)
        schema = {"type": "object", "properties": {}, "required": []} | _untitled(inlined(schema))
        schema.pop("description", None)
        # Types from a docstring guide the model, but only the framework's own schema refuses a call.
        self._enforced = Tool(name=native.name, parameters=schema)
        description, parameters = documented(native.description or "", schema)
        self.tool = Tool(name=native.name, description=description, parameters=parameters, **_marks(native))

    def bind(self, instance: Any, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Return the call, ready to run. Raises ValueError for arguments that do not fit."""
        check_arguments(self._enforced, arguments)
        native = getattr(instance, self._attribute)
        call = _call_langchain if _is_langchain(native) else _call_agents
        return lambda: finished(call(native, arguments))


def is_framework_tool(value: Any) -> bool:
    return _is_langchain(value) or (
        not isinstance(value, type)
        and {"on_invoke_tool", "params_json_schema"} <= set(getattr(type(value), "__dataclass_fields__", ()))
    )


def definition(native: Any) -> tuple[Any, ...]:
    """Return a value that is equal for two tool objects when one description serves for both."""
    schema = (native.args_schema or type(native)) if _is_langchain(native) else native.params_json_schema
    return native.name, native.description, schema, _marks(native)


def wrapped_functions(native: Any) -> list[Any]:
    """Return the Python functions that a tool object was made from."""
    names = ("func", "coroutine") if _is_langchain(native) else ("__wrapped__",)
    return [function for name in names if (function := getattr(native, name, None))]


def _is_langchain(value: Any) -> bool:
    return hasattr(type(value), "tool_call_schema") and hasattr(type(value), "invoke")


def _marks(native: Any) -> dict[str, Any]:
    """Read `misstep.tool`, which may stand above or below the framework's decorator."""
    marks = {"timeout": getattr(native, "timeout_seconds", None)}
    for marked in (*wrapped_functions(native), native):
        marks |= {key: value for key, value in getattr(marked, MARKS, {}).items() if value}
    return marks


def _langchain_schema(native: Any) -> dict[str, Any]:
    if native.args_schema is None and wrapped_functions(native):  # The older `Tool` takes one string.
        return {"properties": native.args, "required": list(native.args)}
    schema = native.tool_call_schema
    if isinstance(schema, dict):
        return schema
    return schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema.schema()


def _agents_schema(native: Any) -> dict[str, Any]:
    """Return the schema without strict mode's rule that arguments with defaults are required too."""
    if guard := next((name for name in RUNNER_GUARDS if getattr(native, name, None)), None):
        raise UserError(
            f"The tool `{native.name}` sets `{guard}`, which only the Agents SDK's runner enforces. Move "
            "that check into the tool, or give misstep a copy without it."
        )
    optional = {
        name
        for function in wrapped_functions(native)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
        if not getattr(parameter.default, "is_required", bool)()  # A pydantic `Field` may have no default.
    }
    schema = native.params_json_schema
    return schema | {"required": [name for name in schema.get("required", []) if name not in optional]}


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop the titles that pydantic makes from names, which would only lengthen a prompt."""
    plain = {key: value for key, value in schema.items() if key != "title"}
    if "properties" in plain:
        plain["properties"] = {
            name: _untitled(item) if isinstance(item, dict) else item
            for name, item in plain["properties"].items()
        }
    return plain


def _call_langchain(native: Any, arguments: dict[str, Any]) -> Any:
    if hasattr(native, "coroutine"):
        is_async = native.func is None
    else:
        is_async = not type(native)._arun.__module__.startswith("langchain_core.")
    if any(getattr(native, handler) for handler in ERROR_HANDLERS):
        # A handler would turn an exception into a result. The copy runs the original's code and state.
        original, native = native, native.model_copy(update=dict.fromkeys(ERROR_HANDLERS, False))
        vars(native).update(_run=original._run, _arun=original._arun)
    return native.ainvoke(arguments) if is_async else native.invoke(arguments)


def _call_agents(native: Any, arguments: dict[str, Any]) -> Any:
    # By default the SDK turns an exception into a result. The user's own object keeps doing so.
    raising = copy.copy(native)
    importlib.import_module("agents.tool").set_function_tool_failure_error_function(raising, None)
    text = json.dumps(arguments)
    context = importlib.import_module("agents.tool_context").ToolContext(
        context=None, tool_name=native.name, tool_call_id=f"call_{uuid.uuid4().hex}", tool_arguments=text
    )
    return raising.on_invoke_tool(context, text)

"""Real clients with their default settings. Each holds a conversation, and returns its replies and log."""

import asyncio
import functools
import json

from served import TOOLS, converse


def functions_of(tools):
    def find_member(name: str) -> str:
        """Find a member by name."""
        return str(tools.find_member(name))

    def lend_book(member: int, title: str) -> str:
        """Lend a book to a member."""
        return tools.lend_book(member, title) or "ok"

    return [find_member, lend_book]


def run_tool(tools, name, arguments):
    try:
        return json.dumps(getattr(tools, name)(**arguments)), False
    except ValueError as error:
        return str(error), True


def with_chat(client, tools, goals, stream):
    messages, replies = [], []
    for goal in goals:
        messages.append({"role": "user", "content": goal})
        replies.append(converse(client, messages, tools, stream=stream)[-1].choices[0].message.content)
    return replies, messages


def with_responses(client, tools, goals, stream):
    given = {"model": "misstep", "tools": [{"type": "function", **tool["function"]} for tool in TOOLS]}
    items, replies = [], []
    for goal in goals:
        items.append({"role": "user", "content": goal})
        while items[-1].get("role") != "assistant":
            if stream:
                with client.responses.stream(**given, input=items) as events:
                    response = events.get_final_response()
            else:
                response = client.responses.create(**given, input=items)
                type(response).model_validate(response.to_dict())
            items += [item.to_dict() for item in response.output]
            for call in (item for item in response.output if item.type == "function_call"):
                text, failed = run_tool(tools, call.name, json.loads(call.arguments))
                items.append(
                    {
                        "type": "function_call_output",
                        "call_id": call.call_id,
                        "output": "Error: " * failed + text,
                    }
                )
        replies.append(response.output_text)
    return replies, items


def anthropic_at(client, **more):
    import anthropic

    return anthropic.Anthropic(base_url=str(client.base_url.join("/")), api_key=client.api_key, **more)


def with_anthropic(client, tools, goals, stream):
    schemas = [
        {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in TOOLS
    ]
    given, api = {"model": "misstep", "max_tokens": 1024, "tools": schemas}, anthropic_at(client).messages
    messages, replies = [], []
    for goal in goals:
        content = goal
        while content:
            messages.append({"role": "user", "content": content})
            if stream:
                with api.stream(**given, messages=messages) as events:
                    reply = events.get_final_message()
            else:
                reply = api.create(**given, messages=messages)
            messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
            seen = {b.id: run_tool(tools, b.name, b.input) for b in reply.content if b.type == "tool_use"}
            content = [
                {"type": "tool_result", "tool_use_id": key, "content": text, "is_error": failed}
                for key, (text, failed) in seen.items()
            ]
        replies.append(reply.content[0].text)
    return replies, messages


def with_agents_sdk(client, tools, goals, stream, **settings):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def talk():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as own:
            agents.set_default_openai_client(own, use_for_tracing=False)
            agent = agents.Agent(
                "librarian",
                model="misstep",
                tools=[*map(agents.function_tool, functions_of(tools))],
                **settings,
            )
            items, replies = [], []
            for goal in goals:
                items.append({"role": "user", "content": goal})
                if stream:
                    async for _ in (run := agents.Runner.run_streamed(agent, items)).stream_events():
                        pass
                else:
                    run = await agents.Runner.run(agent, items)
                items = run.to_input_list()
                replies.append(run.final_output)
            return replies, items

    return asyncio.run(talk())


def with_pydantic_ai(client, tools, goals, stream, **settings):
    import pydantic_ai
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers.openai import OpenAIProvider

    def retrying(function):
        @functools.wraps(function)
        def call(**arguments):
            try:
                return function(**arguments)
            except ValueError as error:
                raise pydantic_ai.ModelRetry(str(error)) from None

        return call

    async def drain(context, events):
        async for _ in events:
            pass

    async def talk():
        model = infer_model(
            "openai:misstep", lambda _: OpenAIProvider(base_url=str(client.base_url), api_key="none")
        )
        agent, history, replies = (
            pydantic_ai.Agent(model, tools=[*map(retrying, functions_of(tools))], **settings),
            [],
            [],
        )
        for goal in goals:
            run = await agent.run(
                goal, message_history=history, event_stream_handler=drain if stream else None
            )
            history = run.all_messages()
            replies.append(run.output)
        return replies, json.loads(run.all_messages_json())

    return asyncio.run(talk())


def with_langchain(client, tools, goals, stream):
    from langchain.agents import create_agent
    from langchain_core.load import dumpd
    from langchain_core.messages import messages_to_dict
    from langchain_core.tools import StructuredTool, ToolException
    from langchain_openai import ChatOpenAI

    def handled(function):
        @functools.wraps(function)
        def call(**arguments):
            try:
                return function(**arguments)
            except ValueError as error:
                raise ToolException(f"Error: {error}") from None

        return StructuredTool.from_function(call, handle_tool_error=True)

    model = ChatOpenAI(model="misstep", base_url=str(client.base_url), api_key="none", streaming=stream)
    agent, messages, replies = create_agent(model, [*map(handled, functions_of(tools))]), [], []
    for goal in goals:
        messages = agent.invoke({"messages": [*messages, {"role": "user", "content": goal}]})["messages"]
        replies.append(messages[-1].text)
    return replies, dumpd(messages) if stream else messages_to_dict(messages)


CLIENTS = with_chat, with_responses, with_anthropic, with_agents_sdk, with_pydantic_ai, with_langchain

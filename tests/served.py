"""A served bundle whose roles are scripted, and a client that runs the starter's tools."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager

import openai
import uvicorn

from misstep.cli.starter.tools import Library
from misstep.envs.classes import Environments
from misstep.serve.app import create_app
from scenes import SOLVED, failed

TOOLS = [
    {"type": "function", "function": method.tool.model_dump(include={"name", "description", "parameters"})}
    for method in Environments(Library, 1).methods(Library()).values()
]


def librarian(body):
    """Plans `Lend TITLE to NAME.` with the name as written, and after advice with a capital."""
    system, user = (message["content"] for message in body["messages"])
    title, name = re.findall(r"Lend (\w+) to (\w+)", user)[-1]
    if "\nTools:" in system:
        name = name.title() if "capital" in user else name
        return f'1. find_member("{name}")\n2. lend_book($1.id, "{title}")\n3. answer("Lent to {name}.")'
    if " -> " not in user:
        return f"lend_book {title}"
    if name == "nobody" and 'find_member("Nobody")' not in user:
        return failed("escalate", "who is that?")
    return SOLVED if "answer(" in user else failed(advice="use a capital", cause="wrong_argument")


def scripted_roles(server):
    return [*server.role("planner", trained="true"), *server.role("critic", trained="true")]


def library():
    (own := Library()).reset()
    return own


@contextmanager
def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(runtime, key="", worker=None, shadow=None):
    with listening(create_app(runtime, key, worker, shadow)) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def ask(client, messages, stream=False, tools=TOOLS, **more):
    if not stream:
        return client.chat.completions.create(model="misstep", messages=messages, tools=tools, **more)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="misstep", messages=messages, tools=tools, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def step(client, messages, tools, **more):
    """One request, and the calls that it asks for. It returns the reply."""
    reply = ask(client, messages, **more)
    message = reply.choices[0].message
    messages.append(message.model_dump(exclude_none=True))
    for call in reversed(message.tool_calls or []):
        try:
            seen = json.dumps(getattr(tools, call.function.name)(**json.loads(call.function.arguments)))
        except ValueError as error:
            seen = f"Error: {error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": seen})
    return reply


def converse(client, messages, tools, **more):
    replies = [step(client, messages, tools, **more)]
    while replies[-1].choices[0].finish_reason == "tool_calls":
        replies.append(step(client, messages, tools, **more))
    return replies

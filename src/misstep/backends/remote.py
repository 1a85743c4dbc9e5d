"""A model behind an OpenAI-compatible endpoint."""

import asyncio
import codecs
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from misstep.config.api_keys import api_key
from misstep.config.schema import Endpoint, Server
from misstep.core.extras import require
from misstep.core.values import as_data, one_line, shorten
from misstep.types.episode import Prompt
from misstep.types.protocols import Unavailable

OnText = Callable[[str], object]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    completion_tokens: int
    cut: bool = False
    calls: Sequence[tuple[str, str]] = ()
    """Each tool call has its name, and its arguments as JSON text."""
    tokens: Sequence[tuple[float, int]] = ()
    """Each token has its log-probability and the place in `text` at which it ends, if they were sent."""


class Remote:
    """Calls run on threads, since an async client would be tied to one event loop and a run has many."""

    def __init__(self, endpoint: Endpoint, section: str) -> None:
        """Connect to the endpoint. `section` is where the config names the endpoint."""
        self._endpoint = endpoint
        self._client, self._key = connect(endpoint, section, endpoint.timeout, endpoint.retries)
        self._threads = ThreadPoolExecutor(endpoint.concurrency)

    async def ask(self, prompt: Prompt, on_text: OnText | None = None, **options: Any) -> Reply:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._ask, prompt, on_text, options)

    def _ask(self, prompt: Prompt, on_text: OnText | None, options: dict[str, Any]) -> Reply:
        create = partial(
            self._client.chat.completions.create, model=self._endpoint.model, messages=prompt, **options
        )
        try:
            reply = _streamed(create, on_text) if on_text else create()
            read, written = (int(getattr(reply.usage, name, None) or 0) for name in Reply._fields[1:3])
            [choice, *_] = reply.choices
            text = as_data(choice.message.content or "").strip()
            functions = (call.function for call in choice.message.tool_calls or ())
            calls = [(as_data(function.name), as_data(function.arguments or "{}")) for function in functions]
            return Reply(text, read, written, choice.finish_reason == "length", calls, _tokens(choice))
        except Exception as error:  # Besides the client's own errors, a server may send any shape of reply.
            raise Unavailable(f"{self._endpoint.model} did not answer ({quoted(error, self._key)})") from None


def _tokens(choice: Any) -> list[tuple[float, int]]:
    entries = getattr(choice.logprobs, "content", None) or []
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # A character may span tokens.
    pieces = [decode(bytes(entry.bytes or entry.token.encode())) for entry in entries]
    stripped = len(written := "".join(pieces)) - len(written.lstrip())
    ends = (max(0, end - stripped) for end in accumulate(map(len, pieces)))
    return [(min(0.0, float(entry.logprob)), end) for entry, end in zip(entries, ends, strict=True)]


def _streamed(create: Callable[..., Any], on_text: OnText) -> Any:
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletion

    state: Any = ChatCompletionStreamState()
    with create(stream=True, stream_options={"include_usage": True}) as chunks:
        if "json" in chunks.response.headers.get("content-type", ""):  # This server does not stream.
            return ChatCompletion.construct(**json.loads(chunks.response.read()))
        for chunk in chunks:
            for event in state.handle_chunk(chunk):
                if event.type == "content.delta":
                    on_text(event.snapshot)
    return state.current_completion_snapshot


def connect(server: Server, section: str, timeout: float, retries: int) -> tuple[Any, str]:
    """Return an OpenAI client and its key. `section` is where the config names the server."""
    require("endpoints")
    import openai  # It takes a second to import.

    key = api_key(server.api_key_env, section)
    client = openai.OpenAI(base_url=server.url, api_key=key or "none", timeout=timeout, max_retries=retries)
    return client, key


def quoted(error: Exception, key: str) -> str:
    """Quote an error briefly, and without the key, which a server may echo."""
    return shorten(one_line(str(error).replace(key, "[key]") if key else str(error)), 200)

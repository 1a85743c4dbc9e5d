"""vLLM's HTTP protocol, as of 0.35: completions by token id, and loading adapters while it runs."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import openai

from misstep.backends.completions import Completion
from misstep.backends.remote import connect, quoted
from misstep.config.schema import Vllm
from misstep.core.errors import UserError
from misstep.core.keys import digest

Result = TypeVar("Result")
FIRST_WAIT, LONGEST_WAIT = 0.25, 10.0
UNFILTERED = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
}
"""Left unsaid, these come from the model's generation config, and samples would follow another policy."""
log = logging.getLogger(__name__)


class Client:
    def __init__(self, settings: Vllm) -> None:
        """Connect, and fail at once if the server cannot be reached."""
        self.settings, self._quiet_until = settings, 0.0
        self._http, self._key = connect(settings, "vllm", settings.timeout, retries=0)
        try:
            cards = self._http.get("/models", cast_to=object)["data"]
            base = next(card for card in cards if not card.get("parent"))
            self.base: str = base["id"]
            self.context: int | None = base.get("max_model_len")
        except (openai.OpenAIError, LookupError, TypeError, ValueError, StopIteration) as error:
            raise UserError(
                f"`vllm.url`: no model is listed at {settings.url} ({quoted(error, self._key)}). Start "
                "`vllm serve` and end the address in /v1, or set vllm=null to sample in this process."
            ) from None

    def load(self, name: str, folder: Path) -> None:
        try:
            body = {"lora_name": name, "lora_path": str(folder)}
            self._http.post("/load_lora_adapter", body=body, cast_to=str)
        except openai.APIStatusError as error:
            if "already been loaded" in error.message:  # Another rank was first after a restart.
                return
            if error.status_code in (502, 503, 504):
                raise
            raise UserError(
                f"`vllm.url`: the server did not load an adapter ({quoted(error, self._key)}). Start it with "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least "
                "`lora.r`, and set `vllm.adapter_dir` to a folder that it can read."
            ) from None

    def unload(self, name: str) -> None:
        """Unload an adapter. A server that is down or has restarted has nothing to unload."""
        with suppress(openai.OpenAIError):
            body = {"lora_name": name}
            self._http.post("/unload_lora_adapter", body=body, cast_to=str, options={"timeout": LONGEST_WAIT})

    def complete(self, name: str, completion: Completion, stop_ids: list[int]) -> list[tuple[int, float]]:
        """Return each sampled token with its log-probability."""
        body: dict[str, Any] = UNFILTERED | {
            "model": name,
            "prompt": completion.prompt,
            "max_tokens": completion.max_tokens,
            "temperature": completion.temperature,
            "seed": int(digest(completion.key), 16) >> 1,
            "stop_token_ids": stop_ids,
            "logprobs": 0,
            "return_token_ids": True,
        }
        if completion.pattern:
            body["structured_outputs"] = {"regex": completion.pattern}
        reply = self._http.post("/completions", body=body, cast_to=object)
        try:
            [choice] = reply["choices"]
            if choice["finish_reason"] == "abort":
                raise ConnectionAbortedError("the request was aborted")
            return list(
                zip(choice["token_ids"], map(float, choice["logprobs"]["token_logprobs"]), strict=True)
            )
        except (LookupError, TypeError, ValueError):
            raise UserError(
                "`vllm.url`: the server's reply has no token ids with log-probabilities. Use a current vLLM."
            ) from None

    def patiently(
        self, call: Callable[[], Result], reload: Callable[[], None] = lambda: None, over: Event | None = None
    ) -> Result:
        """Sit out a restart. The server comes back without its adapters, so `reload` is called on a 404.

        `over` is set once nobody waits for the result.
        """
        deadline, wait, is_lost = None, FIRST_WAIT, False
        while True:
            try:
                if is_lost:
                    reload()
                return call()
            except (openai.APIConnectionError, openai.APIStatusError, ConnectionError) as error:
                status, why = getattr(error, "status_code", 503), quoted(error, self._key)
            if status < 500 and status not in (404, 408, 429):
                raise UserError(f"`vllm.url`: the server refused a request ({why}). Check its log.")
            was_lost, is_lost = is_lost, status == 404
            if is_lost and not was_lost:
                continue
            if deadline is None:
                deadline = time.monotonic() + self.settings.restart_seconds
                self._say_waiting(why)
            if time.monotonic() >= deadline or (over or Event()).wait(wait):
                raise UserError(
                    f"`vllm.url`: no answer for {self.settings.restart_seconds:g} seconds ({why}). Start the "
                    "server, then run the same command again, with --resume if it was training."
                )
            wait = min(2 * wait, LONGEST_WAIT)

    def _say_waiting(self, why: str) -> None:
        """Warn once for all the requests that meet one outage."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 6 * LONGEST_WAIT
            log.warning("Waiting for vLLM (%s).", why)

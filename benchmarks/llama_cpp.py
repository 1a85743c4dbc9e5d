"""llama.cpp's side: `llama-server` samples the same prompts from the merged planner. It does not train."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from turns import Gate, now
from workloads import Workload, prompts_for, tasks_at

from misstep.backends.chat import Chat
from misstep.export.gguf import write_base

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CHECKED_TOKENS = 12


def run(gate: Gate, workload: Workload, program: str) -> None:
    runner = workload.runner()
    config, group = runner.config, runner.config.train.num_generations
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    model, chat = PeftModel.from_pretrained(base, workload.adapter).merge_and_unload(), Chat(tokenizer)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(prompt: list[int], **settings: Any) -> Any:
        body = {"prompt": prompt, "samplers": ["temperature"], "return_tokens": True, **settings}
        with LOCAL.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return json.load(reply)

    def sample(prompt: list[int]) -> Any:
        """One request for a group, so that its slots share the prompt."""
        return ask(
            prompt, n_cmpl=group, n_predict=config.agent.max_plan_tokens, temperature=config.train.temperature
        )

    def prompts_at(step: int) -> list[list[int]]:
        return [chat.encode(prompt) for prompt in prompts_for(runner, tasks_at(runner, step))]

    with tempfile.TemporaryDirectory() as scratch:
        write_base(model, tokenizer, path := Path(scratch) / "planner.gguf", config.runtime.dtype)
        slots = config.train.tasks_per_step * group
        options = ["--host", "127.0.0.1", "--port", port, "-np", slots, "-c", 1024 * slots, "--log-disable"]
        server = subprocess.Popen(map(str, [program, "-m", path, "-t", torch.get_num_threads(), *options]))
        try:
            _wait_for(server, port)
            prompt = prompts_at(-1)[0]
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=CHECKED_TOKENS, do_sample=False)
            found = ask(prompt, n_predict=CHECKED_TOKENS, temperature=0)["tokens"]
            prompts = prompts_at(0)
            gate.ready(same_greedy_tokens=prompt + found == expected[0].tolist())
            for step in count(1):
                start = now()
                with ThreadPoolExecutor(len(prompts)) as threads:
                    replies = [reply for own in threads.map(sample, prompts) for reply in own]
                seconds, prompts = now() - start, prompts_at(step)
                assert len(replies) == slots
                gate.done(sample=seconds)
        finally:
            server.terminate()
            server.wait()


def _wait_for(server: "subprocess.Popen[bytes]", port: int) -> None:
    while server.poll() is None:
        with suppress(OSError), LOCAL.open(f"http://127.0.0.1:{port}/health"):
            return
        time.sleep(0.2)
    raise RuntimeError(f"llama-server ended with code {server.returncode}")

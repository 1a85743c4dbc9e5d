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

import gguf
import torch
import transformers
from peft import PeftModel
from turns import Gate, now
from workloads import Workload, prompts_for, tasks_at

from misstep.backends.chat import Chat

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CHECKED_TOKENS = 12


def run(gate: Gate, workload: Workload, program: str) -> None:
    suite = workload.suite()
    config, group = suite.config, suite.config.train.num_generations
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
        return [chat.encode(prompt) for prompt in prompts_for(suite, tasks_at(suite, step))]

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(model, tokenizer, path := Path(scratch) / "planner.gguf", config.runtime.dtype)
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


def write_gguf(model: Any, tokenizer: Any, path: Path, dtype: str) -> None:
    """For Llama models with SmolLM's tokenizer. conda-forge's llama.cpp comes with no converter."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(index, gguf.TokenType.NORMAL) for index in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        halved = dtype == "bfloat16" and weight.dim() == 2
        kind = gguf.GGMLQuantizationType.BF16 if halved else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

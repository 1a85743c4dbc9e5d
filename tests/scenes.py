"""Scripted policies, shop tasks and tiny models, shared by the tests."""

import asyncio
import os
import re
from pathlib import Path

import pytest

from misstep.agents.spec import RolloutSpec
from misstep.config.reader import read_config
from misstep.envs.classes import Environments
from misstep.envs.executor import Executor
from misstep.rollouts.runner import RolloutRunner
from misstep.types.episode import CRITIC, PLANNER, Turn
from misstep.types.plan import parse_plan
from misstep.types.task import Task

ROOT = Path(__file__).parent.parent
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
"""The tiny models run here."""
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="holds only on a CPU")
OPEN = '1. find_order("Ana")\n2. unlock($1)\n'
RIGHT = OPEN + '3. add($1, "mug")\n4. ship($1, "Rome")'
FORGETFUL = OPEN + '3. add($1, "mug")'
SOLVED = "evidence: add mug: 3; ship Rome: 4\nverdict: solved\nnext: finish"


def failed(next_move="replan", advice="ship Rome", cause="missing_step"):
    evidence = "evidence: add mug: 3; ship Rome: missing"
    return f"{evidence}\nverdict: failed\nstep: none\ncause: {cause}\nnext: {next_move}\nadvice: {advice}"


def pieces(text):
    """The scripted policy's tokens: words, single other characters, and end-of-text."""
    return [*re.findall(r"\w+|\W", text), ""]


def turn(role, text, prompt=()):
    ends, end = [], 0
    for piece in pieces(text):
        ends.append(end := end + len(piece))
    return Turn(role=role, prompt=list(prompt), text=text, ids=ends, ends=ends, logprobs=[-0.1] * len(ends))


class Scripted:
    """Says each text in turn, then keeps saying the last."""

    def __init__(self, *texts, context=10**9):
        self.texts, self.context, self.batches = list(texts), context, []

    @property
    def prompts(self):
        return ["\n".join(m["content"] for m in r.prompt) for batch in self.batches for r in batch]

    async def complete(self, requests):
        self.batches.append(list(requests))
        texts = [self.texts.pop(0) if len(self.texts) > 1 else self.texts[0] for _ in requests]
        return [turn(r.role, text, r.prompt) for r, text in zip(requests, texts, strict=True)]

    def fits(self, prompt, max_tokens):
        return self.length(prompt) <= self.context

    def length(self, prompt):
        return sum(len(message["content"]) for message in prompt)


PLAIN = ["format=plan", "agent.checklist_first=false", "agent.max_attempts=3"]


def shop(*overrides):
    return RolloutRunner(read_config(ROOT / "configs/quickstart.yaml", [*PLAIN, *overrides]))


def shop_task(requests=(("add", "mug"), ("ship", "Rome")), solution=None, **customer):
    setup = {
        "customers": [{"name": "Ana", "items": ["pen"], **customer}, {"name": "Ben"}],
        "ticket": {"name": "Ana", "requests": [list(request) for request in requests]},
    }
    return Task(goal="I'm Ana: add a mug and ship it to Rome.", setup=setup, solution=solution)


def play(runner, task, *texts, faults=""):
    """A graded episode in which planner and critic say these texts in turn."""
    script = [turn(CRITIC if index % 2 else PLANNER, text) for index, text in enumerate(texts)]
    [episode] = runner.run([RolloutSpec(task, script=script, max_turns=len(script), faults=faults)], {})
    return episode


def runner_for(factory, *overrides, checker=None):
    runner = shop(*overrides)
    runner.environments = Environments(factory, runner.config.agent.tool_timeout)
    runner.checker = checker
    return runner


def execute(factory, *plans, timeout=5.0):
    """The log of running these plans as successive attempts."""

    async def run():
        async with Environments(factory, timeout).open(Task(goal="g")) as env:
            executor = Executor(env)
            for attempt, text in enumerate(plans):
                await executor.run(parse_plan(text, executor.next_number), attempt)
            return executor.log

    return asyncio.run(run())


TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t.function | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(folder, architecture="Llama", template=None, **settings):
    """Random weights and a small tokenizer whose pad token is end-of-text, as in SmolLM2."""
    import tokenizers
    import torch
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    text = [(ROOT / "src/misstep/cli/starter/tools.py").read_text(), RIGHT, SOLVED, failed()]
    backend.train_from_iterator(
        text, vocab_size=600, special_tokens=["<|im_end|>", "<|im_start|>"], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
    )
    tokenizer.chat_template = template or (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,
    }
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=1, pad_token_id=None, **sizes | settings
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load_tiny(name, adapters=("planner", "critic"), **runtime):
    """With adapters that change the output, which fresh LoRA weights do not."""
    import torch

    from misstep.backends.model import Model
    from misstep.config.schema import Lora, Runtime

    model = Model(name, None, Runtime(**{"device": DEVICE, "dtype": "float32"} | runtime))
    for adapter in adapters:
        model.add_adapter(adapter, Lora(r=4, alpha=8), seed=0)
        for parameter in model.parameters(adapter):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


NOISE = """
from misstep import Score

def of_plan(episode, attempt):
    return Score(sum(episode.turns[attempt.turn].ids) % 7 / 7, "varies with the sample")

def of_reflection(episode, attempt):
    return sum(episode.turns[attempt.critic_turn].ids) % 5 / 5
"""
TINY_CONFIG = """
model: {model}
env: tools.py:Library
tasks: tasks.jsonl
rewards:
  plan_noise: {{function: noise.py:of_plan}}
  reflection_noise: {{function: noise.py:of_reflection, role: critic}}
agent: {{max_plan_tokens: 12, max_reflection_tokens: 8, max_attempts: 2}}
lora: {{r: 4}}
warm_start: {{epochs: 1, repair_examples: 2, critic_examples: 8, checklist_examples: 8, batch_size: 32}}
train: {{max_steps: 4, save_steps: 2, kl_steps: 2, critic_steps: 1, critic_groups: 2, resamples: 0,
  tasks_per_step: 3, num_generations: 3, critic_generations: 3}}
eval: {{max_tasks: 4, max_dev_tasks: 2, controls: [], broken_plans: 0}}
runtime: {{device: DEVICE, dtype: float32}}
wandb: {{mode: disabled}}
""".replace("DEVICE", DEVICE)


def write_project(folder, model):
    """The starter, with rewards that vary between samples so that a random model gets a gradient."""
    from misstep.cli.starter import write_starter

    write_starter(folder)
    (folder / "noise.py").write_text(NOISE)
    (folder / "config.yaml").write_text(TINY_CONFIG.format(model=model))
    return folder / "config.yaml"

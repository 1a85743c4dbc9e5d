"""What ten times the tools, or the turns, costs in sampling and training. The last line printed is JSON.

Four episodes share a list of BFCL's tools. Each turn samples a few tokens and gets a result of fixed length.
"""

import argparse
import json
import time
from contextlib import closing
from typing import Any

from ours import count_flops
from turns import Gate, Side
from workloads import ROOT

from misstep import plugins
from misstep.backends.completions import Completion
from misstep.backends.logprobs import token_logprobs
from misstep.backends.model import Model
from misstep.backends.pieces import Fork, distinct_tokens, split_at_forks
from misstep.backends.sampler import Sampler
from misstep.config.schema import Lora, Runtime
from misstep.render.native import chat_prompt, tool_schema
from misstep.types.episode import PLANNER
from misstep.types.messages import USER, Message
from misstep.types.tools import Tool

EPISODES, REPLY, RESULT = 4, 8, 56
SIZES = {"baseline": (5, 2), "10x-tools": (50, 2), "10x-turns": (5, 20), "8k-prompt": (60, 1)}


def run(gate: Gate, dtype: str, tool_count: int, turns: int) -> None:
    tasks = plugins.load(f"{ROOT}/rollouts/bfcl.py:train", "tasks")()
    functions = {each["name"]: each for task in tasks for each in task["setup"]["functions"]}
    schemas = [tool_schema(Tool(**each), "full") for each in [*functions.values()][:tool_count]]
    model = Model("ibm-granite/granite-4.0-350m", None, Runtime(device="cpu", dtype=dtype))
    model.add_adapter(PLANNER, Lora(), seed=0)
    for parameter in model.parameters(PLANNER):
        parameter.requires_grad_()
    goals = (Message(USER, task["goal"]) for task in tasks[:EPISODES])
    texts = [model.chat.encode(chat_prompt("", schemas, [goal], None)) for goal in goals]
    prompt, wanted, flops = len(texts[0]), [[] for _ in texts], count_flops(model)
    gate.ready()

    start, sampler = time.perf_counter(), Sampler(model)
    for turn in range(turns):
        completions = [Completion(text, REPLY, 1.0, f"{turn} {n}") for n, text in enumerate(texts)]
        sampler.sample(PLANNER, completions)
        for positions, each in zip(wanted, completions, strict=True):
            positions += range(len(each.prompt), len(each.prompt) + len(each.ids))
        texts = [
            each.prompt + each.ids + texts[0][100 : 100 + RESULT] * (turn + 1 < turns) for each in completions
        ]
    sampling = time.perf_counter() - start
    sampler.reset()
    model.drop_merged()

    def train(fork: Fork) -> None:
        with model.holding(fork.stem):
            for branch in fork.branches:
                if isinstance(branch, Fork):
                    train(branch)
                else:
                    token_logprobs(
                        model, [texts[n] for n in branch], [wanted[n] for n in branch]
                    ).sum().backward()

    with model.using(PLANNER):
        train(split_at_forks(texts, model.tree_tokens))
    gate.done(prompt=prompt, tokens=distinct_tokens(sorted(texts)), sample=sampling, tflop=sum(flops) / 1e12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="float32")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    arguments, found = parser.parse_args(), dict[str, Any]()
    for name in arguments.sizes:
        with closing(Side(run, arguments.dtype, *SIZES[name])) as side:
            found[name] = {key: round(value, 2) for key, value in side.step().items()}
        print(name, found[name], flush=True)
    print(json.dumps(found))


if __name__ == "__main__":
    main()

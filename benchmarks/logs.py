"""The time and peak memory of `misstep import` on made-up logs. The last line printed is JSON."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {"id": {"type": "string"}}}}}
    for name in ("find_user", "last_order", "view_order", "refund_order")
]


def conversation(rng: random.Random) -> Iterator[dict[str, Any]]:
    """Half are logged whole, and half with a line for each request."""
    key, by_request = f"u{rng.getrandbits(40)}", rng.random() < 0.5
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": f"I am {key}@mail.org. Refund my last order."}
    ]
    for tool in TOOLS[: rng.randint(1, 4)]:
        function = {"name": tool["function"]["name"], "arguments": json.dumps({"id": key})}
        call = {"id": f"call_{rng.getrandbits(60)}", "type": "function", "function": function}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        if by_request:
            usage = {"prompt_tokens": 90 * len(messages), "completion_tokens": 20}
            yield {
                "messages": messages,
                "tools": TOOLS,
                "response": {"choices": [{"message": reply}], "usage": usage},
            }
        key = f"k{rng.getrandbits(40)}"
        seen = (
            {"error": "no such id"}
            if rng.random() < 0.1
            else {"id": key, "note": "in stock " * rng.randint(1, 40)}
        )
        messages = [
            *messages,
            reply,
            {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(seen)},
        ]
    yield {"messages": [*messages, {"role": "assistant", "content": "Done."}], "tools": TOOLS}


def measure(megabytes: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        log, rng, size = Path(folder, "log.jsonl"), random.Random(0), 0
        with log.open("w") as file:
            while size < megabytes * 1e6:
                size += sum(file.write(json.dumps(line) + "\n") for line in conversation(rng))
        command = [
            sys.executable,
            "-m",
            "misstep",
            "import",
            log,
            "--out",
            Path(folder, "out.jsonl"),
            "--json",
        ]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            said = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    return {
        "seconds": round(seconds, 1),
        "peak_mb": round(usage.ru_maxrss / 1e3),
        "episodes": said["episodes"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    print(json.dumps({size: measure(size) for size in parser.parse_args().megabytes}))

"""Writing small functions. The critic reads the tests that fail.

Submitted code runs in a subprocess with limits on time and memory, on Linux. That stops accidents, and is not
a security boundary: the code has your files and your network.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from misstep import tool

SECONDS, MEGABYTES = 2, 256
RUNNER = f"""
import json, resource, sys
for limit, most in ((resource.RLIMIT_AS, {MEGABYTES} << 20), (resource.RLIMIT_FSIZE, 1 << 20)):
    resource.setrlimit(limit, (most, most))
code, tests = json.load(sys.stdin)
try:
    exec(code, names := {{}})
    ran = [(call, eval(call, names), right) for call, right in tests]
    failures = [f"{{call}} gave {{got!r:.60}}, not {{right!r}}" for call, got, right in ran if got != right]
except BaseException as error:
    failures = [f"{{type(error).__name__}}: {{error}}"[:200]]
with open("failures.json", "w") as file:
    json.dump(failures, file)
"""
EXERCISES = {
    "adds {n} to x": ("x + {n}", lambda x, n: x + n),
    "takes {n} from x": ("x - {n}", lambda x, n: x - n),
    "multiplies x by {n}": ("x * {n}", lambda x, n: x * n),
    "gives the remainder of x divided by {n}": ("x % {n}", lambda x, n: x % n),
    "gives the larger of x and {n}": ("max(x, {n})", max),
    "gives the smaller of x and {n}": ("min(x, {n})", min),
    "says whether x is above {n}": ("x > {n}", lambda x, n: x > n),
    "raises x to the power of {n}": ("x ** {n}", pow),
}


class Coding:
    def reset(self, tests: list[tuple[str, Any]]) -> None:
        self._tests = tests
        self.passed = False

    @tool(idempotent=True, runs_code=True)
    def submit(self, code: str) -> dict[str, Any]:
        """Save Python code and run the tests."""
        failures = run_tests(code, self._tests)
        self.passed = not failures
        return {"failing": failures[:3]}


def check(task: Any, env: Coding, answer: Any) -> dict[str, bool]:
    return {"tests pass": env.passed}


def run_tests(code: str, tests: list[tuple[str, Any]]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-I", "-S", "-c", RUNNER]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, cwd=folder, env={}, start_new_session=True, **quiet
        ) as process:
            try:
                process.communicate(json.dumps([code, tests]).encode(), timeout=SECONDS)
            except subprocess.TimeoutExpired:
                return [f"still running after {SECONDS} seconds"]
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        with suppress(OSError, ValueError):
            return json.loads(Path(folder, "failures.json").read_text())
        return ["the code ended the process"]


def tasks() -> Iterator[dict[str, Any]]:
    for words, (expression, function) in EXERCISES.items():
        for n in range(2, 10):
            code = f"def f(x): return {expression.format(n=n)}"
            yield {
                "goal": f"Write f(x), which {words.format(n=n)}.",
                "setup": {"tests": [[f"f({x})", function(x, n)] for x in (-3, 1, n, n + 1, 25)]},
                "solution": [f"submit({json.dumps(code)})"],
            }

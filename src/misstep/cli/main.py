"""Parsing the command line, and turning errors into messages."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from misstep import __version__
from misstep.cli import commands, episodes, serving
from misstep.cli.terminal import printable
from misstep.core.errors import UserError, is_out_of_memory
from misstep.core.extras import explaining_extras
from misstep.export.adapters import FORMATS
from misstep.types.protocols import Unavailable

OUT_OF_MEMORY = (
    "Out of memory. Lower `runtime.cache_mb` or `lora.r`, or use runtime.dtype=bfloat16 or a smaller `model`."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse alone would refuse overrides that come after a flag.
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    logging.basicConfig(format="%(message)s")
    try:
        # Users' tools may print, and standard output is for the result.
        with redirect_stdout(sys.stderr), explaining_extras():
            result = arguments.command(arguments)
    except (UserError, Unavailable, OSError) as error:
        message = (
            f"{error.filename or 'writing'}: {error.strerror or error}"
            if isinstance(error, OSError)
            else str(error)
        )
        return _fail(message, arguments.json)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(OUT_OF_MEMORY, arguments.json)
    except KeyboardInterrupt:
        hint = " Run the same command with --resume to go on." if hasattr(arguments, "resume") else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 130
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may not be able to encode every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    if result:
        print(json.dumps(result.data) if arguments.json else printable(result.text))
    return result.code if result else 0


def _fail(message: str, as_json: bool) -> int:
    print(printable(message), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="misstep", description="Train a small planner and critic on your tools."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: commands.Command, *paths: str, overrides: bool = True
    ) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        sub.set_defaults(command=command)
        for path in paths:
            sub.add_argument(path, type=Path, metavar=path.upper())
        if overrides:
            sub.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
        sub.add_argument("--json", action="store_true", help="print only JSON on standard output")
        return sub

    init = add("init", commands.init, "dir", overrides=False)
    init.add_argument("--logs", action="store_true", help="start from an agent's logs, in place of tasks")
    add("check", commands.check, "config")
    train = add("train", commands.train, "config")
    train.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    retrain = add("retrain", commands.retrain, "run", "log")
    retrain.add_argument("--out", type=Path, help="folder for the new run (default: RUN-next)")
    retrain.add_argument("--resume", action="store_true", help="go on from the new run's last checkpoint")
    compare = add("compare", commands.compare, "config")
    compare.add_argument("--strategies", metavar="A,B", help="names or path.py:name (default: all built in)")
    compare.add_argument("--minutes", type=float, default=10, help="of training for each (default: 10)")
    compare.add_argument("--out", type=Path, help="folder to write (default: under checkpoints/)")
    compare.add_argument("--resume", action="store_true", help="keep what was trained before")
    rollout = add("rollout", episodes.rollout, "config")
    rollout.add_argument("--out", type=Path, help="file to write (default: a new episodes*.jsonl here)")
    rollout.add_argument("--bundle", type=Path, help="a run or bundle to use (default: the bare base model)")
    rollout.add_argument("--split", choices=["train", "dev", "test"], default="train")
    rollout.add_argument("--samples", type=int, default=1, help="episodes for each task; 1 is greedy")
    rollout.add_argument("--large", action="store_true", help="give every task to the large model")
    score = add("score", episodes.score, "episodes")
    score.add_argument("--config", type=Path, help="replay and grade with this config (default: the run's)")
    score.add_argument("--out", type=Path, help="write the scored episodes to this file")
    logs = add("import", episodes.import_logs, overrides=False)
    logs.add_argument("logs", type=Path, nargs="+", metavar="LOG")
    logs.add_argument("--out", type=Path, required=True, help="file to write")
    logs.add_argument(
        "--redact-personal", action="store_true", help="also emails, phone numbers and the like"
    )
    evaluate = add("eval", commands.evaluate, "run")
    evaluate.add_argument("--against", type=Path, metavar="OLD", help="exit with 3 if RUN does worse than it")
    for sub in (evaluate, retrain):
        sub.add_argument("--tolerance", type=float, default=2, help="points that it may lose (default: 2)")
    evaluate.add_argument("--config", type=Path, help="the tools and tasks to compare on (default: RUN's)")
    add("report", episodes.report, "run")
    export = add("export", commands.export, "run", "out")
    export.add_argument("--format", choices=FORMATS, default=FORMATS[0])
    export.add_argument("--push", metavar="OWNER/NAME", help="upload it to the Hugging Face Hub")
    run = add("run", serving.run, "bundle", overrides=False)
    run.add_argument("goal")
    run.add_argument("--setup", default="{}", metavar="JSON", help="arguments for the environment's reset")
    run.add_argument("--tag", action="append", default=[], help="a tag of the task, such as low_value")
    run.add_argument("--ask", action="store_true", help="when stuck, read advice from standard input")
    run.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
    serve = add("serve", serving.serve, "bundle")
    serve.add_argument("--host", default="127.0.0.1", help="any other than loopback needs an API key")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--shadow", metavar="URL", help="pass requests to this base URL, and only watch them")
    for sub in (run, serve, add("work", serving.work, "bundle")):
        sub.add_argument(
            "--env", required=sub is not serve, help="the tools: path.py:name, path.py, mcp or openapi"
        )
        sub.add_argument("--config", type=Path, help="take endpoints and serving settings from this config")
    return parser

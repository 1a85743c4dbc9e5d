"""The checkout of WorkBench (Styles et al., arXiv 2405.00823, MIT), and its modules, run from any folder."""

import builtins
import importlib.util
import os
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from misstep import UserError

REPOSITORY, COMMIT = "https://github.com/olly-styles/WorkBench", "42f1b6d"
_loading = threading.RLock()


def checkout() -> Path:
    """Return `WORKBENCH_DIR`, or else a clone in the cache, which is made on first use."""
    if folder := os.environ.get("WORKBENCH_DIR"):
        if not Path(folder, "src/tools/toolkits.py").is_file():
            raise UserError(f"WORKBENCH_DIR is {folder}, which is not a checkout of {REPOSITORY}.")
        return Path(folder).resolve()
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "misstep", f"workbench-{COMMIT}")
    with _loading:
        if not path.exists():
            _clone(path)
    return path


def makers_module(name: str) -> ModuleType:
    """Return one of the checkout's modules, such as `src.tools.email`. Each is run only once."""
    with _loading:
        return _run(name)


def _clone(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        clone = Path(folder, "clone")
        try:
            for words in (["clone", "--no-checkout", REPOSITORY, clone], ["-C", clone, "checkout", COMMIT]):
                subprocess.run(["git", *words], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            raise UserError(
                f"git could not clone {REPOSITORY}. Set WORKBENCH_DIR to a checkout of commit {COMMIT}."
            ) from None
        if not path.exists():  # Another process may have been quicker.
            clone.replace(path)


@cache
def _run(name: str) -> ModuleType:
    """Run a module as if from the checkout's root, without changing the folder or the import path."""
    if not all(map(importlib.util.find_spec, ("langchain", "pandas"))):
        raise UserError('WorkBench needs an extra. In misstep\'s checkout, run: pip install ".[workbench]"')
    import numpy
    import pandas

    root = checkout()

    def read_csv(path: str, **options: Any) -> Any:
        return pandas.read_csv(root / path, **options)

    def import_(wanted: str, scope: Any = None, local: Any = None, members: Any = (), level: int = 0) -> Any:
        if wanted == "pandas":
            return SimpleNamespace(**vars(pandas) | {"read_csv": read_csv})
        if wanted == "src.tools":
            return SimpleNamespace(**{member: _run(f"{wanted}.{member}") for member in members})
        return _run(wanted) if wanted.startswith("src.") else __import__(wanted, scope, local, members, level)

    path, module = root / f"{name.replace('.', '/')}.py", ModuleType(name)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
    generator = numpy.random.get_state()  # One of the modules seeds it.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    numpy.random.set_state(generator)
    return module

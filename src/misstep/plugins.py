"""Loading users' code, named as `path.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from misstep.core.errors import UserError, describe, suggest
from misstep.core.keys import digest


def load(spec: str, key: str) -> Any:
    """Return the callable that `spec` names. `key` is the setting that it came from, for error messages."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(f"`{key}` is `{spec}`, which names no class or function. Write it as path.py:name.")
    module = load_module(source, key)
    if not callable(getattr(module, name, None)):
        public = [n for n, value in vars(module).items() if callable(value) and not n.startswith("_")]
        raise UserError(f"`{key}`: {source} has no class or function `{name}`.{suggest(name, public)}")
    return getattr(module, name)


def is_module(spec: str) -> bool:
    """Return whether `spec` names a whole file or module, and nothing in it."""
    return spec.endswith(".py") or all(part.isidentifier() for part in spec.split("."))


def load_module(source: str, key: str) -> ModuleType:
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"`{key}`: there is no file {source}. Paths in a config are relative to that config.")
    try:
        return _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{place_of(error, source)}: `{key}` will not import ({describe(error)}). "
            "Fix the file, or install what it needs."
        ) from None


def place_of(error: BaseException, source: str) -> str:
    """Return the last line of `source` that the error passed through, as `file:line`."""
    if isinstance(error, SyntaxError) and error.filename and not error.filename.startswith("<"):
        return f"{error.filename}:{error.lineno}"
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(Path(source).resolve())
    ]
    return f"{source}:{frames[-1].lineno}" if frames else source


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    # Its folder goes last on the path, so it can import its neighbours but hide nothing installed.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    # The plain name is used when it leads to this file, so that a neighbour's import gets the same module.
    for name in (path.stem, f"{path.stem}_{digest(str(path))}"):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    if path.stem.isidentifier() and path.stem not in sys.modules:
        importable = importlib.util.find_spec(path.stem)
        name = path.stem if importable and importable.origin == str(path) else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def generated_rows(source: str, key: str, noun: str) -> list[tuple[str, Any]]:
    """Call the function that `source` names, and return each of its items with a place for errors."""
    function = load(source, key)
    try:
        return [(f"{source}, {noun} {number}", row) for number, row in enumerate(function(), 1)]
    except Exception as error:
        place = place_of(error, source.rpartition(":")[0])
        raise UserError(f"{place}: `{key}` raised {describe(error)}") from None

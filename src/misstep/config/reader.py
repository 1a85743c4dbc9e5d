"""Reading a config file with `key=value` overrides, and pointing at what is wrong with it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from misstep.config.schema import BUILT_IN_ENVS, Config, RemoteRole, Serve
from misstep.core import limits
from misstep.core.errors import UserError, suggest
from misstep.core.files import read_text
from misstep.core.yaml import explained

Key = tuple[str, ...]
DATASET = re.compile(r"\w[\w.-]*/(?!.*\.[A-Za-z]{2,7}$)[\w.-]+")
"""This matches a dataset's `owner/name`, with no file's suffix."""
MAY_HOLD_SECRETS = ("mcp", "serve")
FORMS = {
    "url": "an http or https address with no password or query, such as http://localhost:8000/v1",
    "variable": "the name of an environment variable that holds the key, and not the key itself",
}


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read a config, resolving paths against its file, or for an override against the current folder."""
    return _build(*_read_yaml(path), overrides, path)


def override(config: Config, overrides: Sequence[str]) -> Config:
    return _build(config.model_dump(), {}, overrides, Path("config"))


def _build(data: dict[str, Any], places: dict[Key, str], overrides: Sequence[str], path: Path) -> Config:
    for text in overrides:
        places[_apply(data, text)] = f"override `{text}`"
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        raise UserError("\n".join(_explain(problem, places, path) for problem in error.errors())) from None

    _check_alternatives(config, path)

    def anchored(value: str, *key: str) -> str:
        overridden = places.get(key, "").startswith("override")
        return _anchor(value, key[-1], [Path(), path.parent] if overridden else [path.parent])

    for name in ("model", "env", "tasks", "dev_tasks", "eval_tasks", "checker", "strategy"):
        if (value := getattr(config, name)) and not (name == "env" and value in BUILT_IN_ENVS):
            setattr(config, name, anchored(value, name))
    for name, reward in config.rewards.items():
        if reward.function:
            reward.function = anchored(reward.function, "rewards", name, "function")
    executors = config.hierarchy.executors
    executors |= {name: anchored(spec, "hierarchy", "executors", name) for name, spec in executors.items()}

    def absolute(value: str, *key: str) -> str:
        folder = Path() if places.get(key, "").startswith("override") else path.parent
        return str((folder / Path(value).expanduser()).resolve())

    for name, field in (
        ("judge", "cache"),
        ("vllm", "adapter_dir"),
        ("memory", "path"),
        ("serve", "record"),
        ("openapi", "document"),
    ):
        if value := getattr(section := getattr(config, name), field, None):
            setattr(section, field, absolute(value, name, field))
    if config.serve.jobs != Serve().jobs and "://" not in config.serve.jobs:
        config.serve.jobs = absolute(config.serve.jobs, "serve", "jobs")
    if config.mcp and config.mcp.command:
        config.mcp.cwd = absolute(config.mcp.cwd or ".", "mcp", "cwd" if config.mcp.cwd else "command")
    config.warm_start.episodes = [absolute(v, "warm_start", "episodes") for v in config.warm_start.episodes]
    config.logs = [absolute(source, "logs") for source in config.logs]
    for role, endpoint in config.roles.items():
        endpoint.logs = [absolute(source, "roles", role, "logs") for source in endpoint.logs]
    return config


def _check_alternatives(config: Config, path: Path) -> None:
    if config.tasks is None and not config.logs:
        raise UserError(f"{path}: `tasks` is missing. Add a line `tasks: ...`, or `logs: ...`.")
    for role, endpoint in config.roles.items():
        if endpoint.logs and role != "large_planner":
            raise UserError(f"{path}: `roles.{role}.logs`: only `large_planner` can be replayed. Remove it.")
        if not (endpoint.url or endpoint.logs):
            raise UserError(f"{path}: `roles.{role}.url` is missing. Add a line `roles.{role}.url: ...`.")


def config_text(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Return the dotted keys whose values differ."""
    before, after = dict(_flatten(old.model_dump())), dict(_flatten(new.model_dump()))
    return {k: (before.get(k), after.get(k)) for k in before | after if before.get(k) != after.get(k)}


def _flatten(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _anchor(value: str, key: str, folders: list[Path]) -> str:
    file, colon, name = value.rpartition(":")
    is_code = file.endswith(".py")
    if not is_code:
        has_split = key.endswith("tasks") and re.fullmatch(r".+#[\w/-]+", value)
        file, colon, name = value.rpartition("#") if has_split else (value, "", "")
    candidates = [(folder / Path(file).expanduser()).resolve() for folder in folders]
    existing = next((candidate for candidate in candidates if candidate.exists()), None)
    # What is left alone is a model or a dataset on the Hub, a built-in strategy or an installed module.
    if existing and (is_code or key != "strategy") and not (key == "env" and existing.is_dir()):
        return f"{existing}{colon}{name}"
    is_file = key.endswith("tasks") and ":" not in value and not DATASET.fullmatch(file)
    return f"{candidates[0]}{colon}{name}" if is_code or is_file or file.endswith(".py") else value


def _read_yaml(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    text = read_text(path)
    with explained(path):
        data, node = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
        limits.check_size(data)
    if not isinstance(data, dict):
        raise UserError(f"{path}: expected `key: value` lines, with at least `model`, `env` and `tasks`.")
    places: dict[Key, str] = {}
    _find_places(node, (), path, places)
    # A section whose keys are all commented out means its defaults.
    return {
        key: value for key, value in data.items() if value is not None or key not in Config.model_fields
    }, places


def _find_places(node: yaml.Node | None, prefix: Key, path: Path, places: dict[Key, str]) -> None:
    for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
        key, place = (*prefix, str(name.value)), f"{path}:{name.start_mark.line + 1}"
        if key in places:
            raise UserError(f"{place}: `{'.'.join(key)}` is already set at {places[key]}. Keep one of them.")
        places[key] = place
        _find_places(value, key, path, places)


def _apply(data: dict[str, Any], override: str) -> Key:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise UserError(f"`{override}` is not an override. Write key=value, such as train.max_steps=10.")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text
    *sections, last = key = tuple(dotted.split("."))
    for section in sections:
        if not isinstance(data.get(section), dict):
            data[section] = {}
        data = data[section]
    data[last] = text if key in (("output_dir",), ("system",)) else value
    return key


def _explain(problem: Any, places: dict[Key, str], path: Path) -> str:
    key = tuple(map(str, problem["loc"]))
    inside = [place for k, place in places.items() if k[: len(key)] == key]
    around = [places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in places]
    place, dotted = (inside or around or [str(path)])[0], ".".join(key)
    if key[-1] == "[key]":
        known = list(get_args(RemoteRole))
        hint = suggest(key[-2], known) or f" The roles are {', '.join(known)}."
        return f"{place}: `{'.'.join(key[:-1])}` is not a role.{hint}"
    if problem["type"] == "missing":
        return f"{path}: `{dotted}` is missing. Add a line `{dotted}: ...`."
    if problem["type"] == "extra_forbidden":
        known = _keys_at(key[:-1])
        elsewhere = [k for k in _every_key() if k.split(".")[-1] == key[-1]]
        hint = f" Did you mean `{elsewhere[0]}`?" if elsewhere else suggest(key[-1], known)
        return f"{place}: unknown key `{dotted}`.{hint or ' The keys here are ' + ', '.join(known) + '.'}"
    if problem["type"] == "model_type":
        return f"{place}: `{dotted}` is a section. Give it keys, such as `{dotted}.{_keys_at(key)[0]}`."
    if key[0] in MAY_HOLD_SECRETS or problem["type"] == "string_pattern_mismatch":  # Values are left unsaid.
        where = "override" if place.startswith("override") else place
        if problem["type"] != "string_pattern_mismatch" and key[:2] != ("mcp", "env"):
            return f"{where}: `{dotted}`: {problem['msg']}."
        return f"{where}: `{dotted}` must be {FORMS['url' if key[-1] == 'url' else 'variable']}."
    return f"{place}: `{dotted}` is {problem['input']!r}. {problem['msg']}."


def _keys_at(key: Key) -> list[str]:
    section: Any = Config
    for part in key:
        is_model = isinstance(section, type) and issubclass(section, BaseModel)
        section = section.model_fields[part].annotation if is_model else get_args(section)[1]
        section = get_args(section)[0] if isinstance(section, UnionType) else section
    return list(section.model_fields)


def _every_key() -> list[str]:
    return [key for key, _ in _flatten(Config(model="", env="", tasks="").model_dump())]

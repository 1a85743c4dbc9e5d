"""Reading YAML without its surprises: `no`, `007`, `12:30` and dates stay text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import yaml

from misstep.core import limits
from misstep.core.errors import UserError
from misstep.core.files import read_text

CUT = re.compile(r" (#(?:[^\s#]| \d)[^\n\0]{0,40})")
"""This matches a comment that looks like the rest of a sentence, such as ` #123 for Ana`."""


class Padded(str):
    """This is a number as it was typed, such as `1.10`, which would not be written back the same."""

    place = ""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    exact_in: Path | None = None

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if not self.exact_in or not isinstance(node, yaml.ScalarNode) or node.style:
            return value
        end = node.end_mark
        place = f"{self.exact_in}:{end.line + 1}"
        if isinstance(value, str | None) and (cut := CUT.match(end.buffer or "", end.pointer or 0)):
            raise UserError(
                f"{place}: YAML takes `{cut[1]}` for a comment. Put quotes around the whole text or, if it "
                "is one, two spaces before it."
            )
        if isinstance(value, float) and "e" not in node.value.lower() and re.search(r"\.\d+0$", node.value):
            value = Padded(node.value)
            value.place = place
        return value

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"`{key.value}` is given twice", key.start_mark)
            seen.add(str(key.value) if isinstance(key, yaml.ScalarNode) else "")
        return node


for _tag, _form in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_form})$"), None)


def read_yaml_rows(path: Path, key: str, is_exact: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield, with their places, the items of a list that may be under `key`, or else the file's documents.

    With `is_exact`, nothing that was typed is lost without a word: to a comment, or as a number's last zero.
    """
    with explained(path):
        loader = _Loader(read_text(path))
        loader.exact_in = path if is_exact else None
        while loader.check_node():
            node = loader.get_node()
            if isinstance(node, yaml.MappingNode):
                node = next((value for name, value in node.value if str(name.value).lower() == key), node)
            for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                if item and (row := loader.construct_document(item)) is not None:
                    yield f"{path}:{item.start_mark.line + 1}", row


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UserError(f"{path}: it is {limits.TOO_DEEP}. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or error
        has_odd_space = "\xa0" in (getattr(mark, "buffer", None) or "")
        fix = "Replace its no-break spaces" if has_odd_space else "Check the indents, colons and quotes"
        raise UserError(f"{place}: not valid YAML ({problem}). {fix}.") from None

import pickle

import pytest

from misstep import plugins
from misstep.core.errors import UserError


def test_a_plugin_is_a_real_module_even_when_named_like_an_installed_one(tmp_path):
    (tmp_path / "json.py").write_text(
        "import dataclasses, json\n@dataclasses.dataclass\nclass A:\n  x = json.dumps(1)"
    )
    kind = plugins.load(f"{tmp_path}/json.py:A", "env")
    assert pickle.loads(pickle.dumps(kind())).x == "1"


def test_a_neighbour_imports_the_same_module(tmp_path):
    (tmp_path / "my_tools.py").write_text("class A: pass")
    (tmp_path / "my_checks.py").write_text("from my_tools import A")
    assert plugins.load(f"{tmp_path}/my_tools.py:A", "env") is plugins.load(
        f"{tmp_path}/my_checks.py:A", "env"
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport not_installed", r"broken.py:2: `env` will not import \(ModuleNotFoundError"),
        ("\n\ndef (", "broken.py:3: .*SyntaxError"),
        ("raise SystemExit", "broken.py:1: .*SystemExit"),
        ("class Shops: pass", "Did you mean `Shops`"),
    ],
)
def test_a_plugin_that_will_not_load_says_where(tmp_path, source, message):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(UserError, match=message):
        plugins.load(f"{tmp_path}/broken.py:Shop", "env")

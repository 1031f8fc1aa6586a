import re
from pathlib import Path

from moorage.plugins import chat
from moorage.plugins.chat.families import CALL_SYNTAXES, MESSAGE_SYNTAXES
from tests.chat.test_real_templates import NOT_FOR_CHAT

PAGE = (Path(__file__).parents[2] / "docs/chat.md").read_text("utf-8")


def test_the_page_lists_exactly_the_warnings_that_the_plugin_gives():
    source = "".join(path.read_text("utf-8") for path in Path(chat.__file__).parent.rglob("*.py"))
    table = PAGE.partition("## Warnings")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.M)) == set(re.findall(r'Warned\(\s*"(\w+)"', source))


def test_the_page_names_every_family_and_every_template_that_fails():
    names = [*(syntax.family for syntax in (*CALL_SYNTAXES, *MESSAGE_SYNTAXES)), *NOT_FOR_CHAT]
    assert [name for name in names if name not in PAGE] == []

"""The manual's list of problem codes is the product's."""

import ast
import re
from pathlib import Path

from moorage.plugins.llama.backends.cuda.errors import EXPLANATIONS

ROOT = Path(__file__).parents[2]
_CODE = re.compile(r"[a-z]+(?:_[a-z]+)+")


def sources():
    return [
        path.read_text(encoding="utf-8")
        for part in ("core", "sdk", "plugins")
        for path in (ROOT / part).rglob("*.py")
    ]


def documented():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    return set(re.findall(r"^\| `([a-z_]+)` \|", page, re.MULTILINE))


def codes_given_in(source):
    """The literals passed as a problem's or a symptom's `code`, or as an error's `problem`."""
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        wanted = "code" if getattr(call.func, "id", "") in ("Problem", "Symptom") else "problem"
        first = call.args[:1] if getattr(call.func, "id", "") == "notice" else []
        for argument in (*first, *(keyword.value for keyword in call.keywords if keyword.arg == wanted)):
            literals = (str(node.value) for node in ast.walk(argument) if isinstance(node, ast.Constant))
            yield from filter(_CODE.fullmatch, literals)


def test_every_problem_code_is_explained():
    given = {code for source in sources() for code in codes_given_in(source)}
    assert {"backend_missing", "wrong_result", "device_full"} <= given
    assert given - documented() == set()


def test_every_explained_code_exists():
    product = "".join(sources())
    assert {code for code in documented() if f'"{code}"' not in product} == set()


def test_every_driver_error_that_is_explained_is_in_the_manual():
    page = (ROOT / "docs/gpus.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| ([\d, ]+) \|", page, re.MULTILINE)
    assert {int(number) for cell in cells for number in cell.split(",")} == set(EXPLANATIONS)

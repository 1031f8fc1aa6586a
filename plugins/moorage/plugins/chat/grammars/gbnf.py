"""Grammars in llama.cpp's notation, GBNF."""

import re
from functools import lru_cache, partial
from typing import Any

from moorage.sdk import BadRequestError

_MOST_CHARACTERS = 100_000
_MOST_DEPTH = 3000
"""Of all rules laid end to end. The compiler follows them by recursion, and more may overflow its stack."""
_TOKEN = re.compile(r'#[^\n]*|\[(?:[^\]\\]|\\.)*\]|"(?:[^"\\]|\\.)*"|\{[^}]*\}|[\w-]+|\.', re.S | re.A)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.S)


@lru_cache(maxsize=32)
def to_lark(gbnf: str) -> str:
    """Raise `BadRequestError` for a grammar that is malformed, or too large.

    GBNF tries every split of a text, but Lark reads the longest terminal that it can and never goes back.
    So the whole grammar becomes one terminal; or, if it is recursive, every character does.
    """
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import GrammarParser, resolve

    names = {"root": "root"}
    try:
        if len(gbnf) > _MOST_CHARACTERS:
            raise ValueError(f"it has over {_MOST_CHARACTERS:,} characters")
        rules = GrammarParser().parse(_TOKEN.sub(partial(_rewritten, names), gbnf) + "\n")
        if missing := next((name for name, plain in names.items() if plain not in rules), None):
            raise ValueError(f'there is no rule "{missing}"')
        if sum(_depth(rule.alternatives.simplify()) for rule in rules.values()) > _MOST_DEPTH:
            raise ValueError("it has too many rules, or they are nested too deep")
        resolve(rules)
        prefix = "RULE" if rules["start"].alternatives.is_terminal() else "rule"
        for number, rule in enumerate(rules.values()):
            rule.name = f"{prefix}_{number}"
        lark = "\n".join([f"start: {rules['start'].name}", *map(str, rules.values())])
    except Exception as error:  # the converter raises plain ones
        raise _unusable(str(error)) from error
    if fault := LLMatcher.validate_grammar(lark):
        raise _unusable(fault)
    return lark


def _depth(node: Any) -> int:
    return 1 + max(map(_depth, node.children()), default=0)


def _rewritten(names: dict[str, str], token: re.Match[str]) -> str:
    """In a form that means the same to the converter, which passes names and escapes on to Lark unchanged."""
    text, characters = token[0], _CHARACTER.findall(token[0][1:-1])
    match text[0]:
        case "#":
            return ""
        case "{":
            return text
        case ".":
            return "[\\x00-\U0010ffff]"
        case '"':
            return "(" + " ".join(f'"{_spelled(character)}"' for character in characters or [""]) + ")"
        case "[":
            negation, spelled = "^" * (characters[:1] == ["^"]), list[str]()
            characters = characters[len(negation) :]
            while characters:
                count = 3 if characters[1:2] == ["-"] and characters[2:] else 1
                spelled.append("-".join(map(_spelled, characters[:count:2])))
                del characters[:count]
            return f"[{negation}{''.join(spelled)}]"
    return names.setdefault(text, f"r{len(names)}")


def _spelled(character: str) -> str:
    """ASCII as `\\xNN`, so that no mark is taken for an operator; all else as itself."""
    if character[2:]:
        character = chr(int(character[2:], 16))
    elif character[1:]:
        character = _ESCAPES.get(character[1], character[1])
    return f"\\x{ord(character):02x}" if character and character.isascii() else character


def _unusable(reason: str) -> BadRequestError:
    reason = " ".join(reason.split())[:200].rstrip(".")
    return BadRequestError(f"The grammar cannot be used: {reason}.", "Correct its GBNF.", field="grammar")

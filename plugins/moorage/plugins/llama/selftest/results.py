"""What one check found."""

from typing import Literal

from msgspec import Struct


class Result(Struct, frozen=True):
    subject: str
    """The devices, and the backend that drove them."""
    check: str
    outcome: Literal["ok", "FAULT", "skipped"]
    detail: str


def result_of(subject: str, check: str, passed: bool, detail: str) -> Result:
    return Result(subject, check, "ok" if passed else "FAULT", detail)

"""What a caller may learn and affect. Every such decision is made here, or by a method of `Caller`.

The host applies these itself, for whoever is `asking`, so a route shows nothing of other keys or models
even if its plugin has never heard of keys.
"""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from msgspec import Struct, structs

from moorage.core.errors import ForbiddenError, MoorageError, Problem, UnauthorizedError
from moorage.core.guards import AUTHENTICATE
from moorage.core.plugins import PluginManager
from moorage.core.types.models import Model
from moorage.core.types.options import Options
from moorage.core.types.requests import Caller
from moorage.core.types.settings import Config

_T = TypeVar("_T")

SERVER = Caller(request_id="server", client="moorage", admin=True)

asking: ContextVar[Caller] = ContextVar("asking", default=SERVER)
"""The caller of the HTTP request that is being served."""

KeepAlives = dict[str, float]
"""How long each key wants a model to stay once it is idle. The longest holds."""

_HIDDEN = "Only an admin key may read this problem."
_FOLDERS = re.compile(
    r"""(?<![\w/\\#.*)\]}>])
    (?: ~?/ (?!(?:v1|api|moorage)/) | [A-Za-z]:\\ )
    (?: (?!\s) (?:(?![.,;:]\s)[^/\\\n"`])+ (?<!\s) [/\\] )+""",
    re.VERBOSE,
)
"""The folders of an absolute path that is no route. A folder's name may have spaces, but ends no clause."""


def is_open(config: Config, plugins: PluginManager) -> bool:
    """Whether nobody has asked for authentication, so that anyone is an admin."""
    return not config.server.api_keys and plugins.built_in.issuperset(plugins.implementers(AUTHENTICATE))


def with_aliased_models(caller: Caller, config: Config) -> Caller:
    """A caller who may use an alias may use the model that has it, under that model's own name too."""
    if caller.models is None:
        return caller
    aliased = (name for name, table in config.models.items() if any(map(caller.may_use, table.aliases)))
    added = (glob.escape(name) for name in aliased if not caller.may_use(name))
    return structs.replace(caller, models=(*caller.models, *added))


def without_folders(value: _T, caller: Caller) -> _T:
    """Only an admin learns where files are. Others get their bare names, in any text that `value` holds."""
    return value if caller.admin else _strip_folders(value)


@contextmanager
def hiding_folders(caller: Caller) -> Iterator[None]:
    """Applies `without_folders` to an error. It makes a copy, since requests may share a load's error."""
    try:
        yield
    except MoorageError as error:
        if (shown := without_folders(error.event(), caller)) != error.event():
            raise shown.error() from error
        raise


def _strip_folders(value: Any) -> Any:
    match value:
        case str():
            return _FOLDERS.sub("", value)
        case tuple():
            return tuple(map(_strip_folders, value))
        case dict():
            return {name: _strip_folders(item) for name, item in value.items()}
        case Struct():
            return structs.replace(value, **_strip_folders(structs.asdict(value)))
    return value


def visible_problems(problems: Iterable[Problem], caller: Caller) -> list[Problem]:
    """A problem's text may name any model, key or path. So others get only its code, unless it is theirs."""
    return [
        problem
        if caller.admin or (problem.model and caller.may_use(problem.model))
        else structs.replace(problem, message=_HIDDEN, remedy="Ask whoever runs this server.", model="")
        for problem in problems
    ]


def keep_alives_after(held: KeepAlives, caller: Caller, asked: float | None, default: float) -> KeepAlives:
    """An admin decides for everyone. Any other key decides only for itself, and for `default` at most."""
    if asked is None:
        return held | {caller.key: max(held.get(caller.key, 0), default)}
    return {caller.key: asked} if caller.admin else held | {caller.key: min(asked, default)}


def load_options(asked: Options, caller: Caller) -> Options:
    """Threads and the batch size last as long as the load, and set the speed of every key's replies."""
    return asked if caller.admin else structs.replace(asked, num_thread=None, num_batch=None)


def check_revised(caller: Caller | None, model: Model) -> None:
    """Refuse a request that is yet to run, if a new config has made its sender a `caller` who may not."""
    if caller is None or caller.scope:
        raise UnauthorizedError("The request's API key was revoked while it waited.", "Use a current key.")
    if not caller.may_use(model.name):
        raise ForbiddenError(f'"{caller.key}" may no longer use model "{model.name}".', "Use another model.")

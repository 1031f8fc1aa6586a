"""A config file and the files that it includes, laid over one another."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from moorage.core.config.checking import Checker
from moorage.core.config.document import Document, Fault, Key, read_document
from moorage.core.config.variables import expand_variables
from moorage.core.errors import ConfigError
from moorage.core.types.units import FilePath

_ADDING_LISTS = (("server", "api_keys"), ("plugins", "require"))
"""If one file's list replaced another's, a key would be revoked or a guard dropped without a word."""


class ConfigFiles:
    """`tables` holds the settings of all the files. Each key remembers the file that gave it."""

    def __init__(self, main: Document, environment: Mapping[str, str]) -> None:
        self.path = main.path
        self.tables: dict[str, Any] = {}
        self._origins: dict[Key, tuple[Document, Key]] = {(): (main, ())}
        self._seen: set[str] = set()
        for document in self._with_included([main], environment):
            own = {name: value for name, value in document.tables.items() if name != "include"}
            self._overlay(self.tables, own, document, ())

    def folder_of(self, key: Key) -> Path:
        """Where a relative path starts: at the file that has it."""
        return self._origin(key)[0].folder

    def error(self, faults: Sequence[Fault]) -> ConfigError:
        """One error that lists every fault, file by file."""
        documents, by_path = {}, defaultdict(list)
        for fault in faults:
            document, key = self._origin(fault.key)
            documents[document.path] = document
            by_path[document.path].append(Fault(key, fault.cause, fault.remedy))
        return ConfigError("\n".join(documents[path].error(own).cause for path, own in by_path.items()))

    def _origin(self, key: Key) -> tuple[Document, Key]:
        """The file that has `key`, or else the nearest table around it; and the key as that file has it."""
        depth = max(depth for depth in range(len(key) + 1) if key[:depth] in self._origins)
        document, own = self._origins[key[:depth]]
        return document, (*own, *key[depth:])

    def _with_included(self, chain: list[Document], environment: Mapping[str, str]) -> Iterator[Document]:
        """The last of `chain`, after all that it includes. A file that is named twice is read once."""
        document = chain[-1]
        for position, path in enumerate(_included_paths(document, environment)):
            key, real = ("include", position), os.path.realpath(path)
            if real in (os.path.realpath(each.path or "") for each in chain):
                circle = " includes ".join([*(str(each.path) for each in chain), str(path)])
                raise document.error([Fault(key, f"a file includes itself: {circle}.", "Remove this entry.")])
            if real not in self._seen:
                self._seen.add(real)
                try:
                    included = read_document(path)
                except OSError as error:
                    cause = f"the included file {path} cannot be read: {error.strerror}."
                    raise document.error([Fault(key, cause, "Correct `include`.")]) from error
                yield from self._with_included([*chain, included], environment)
        yield document

    def _overlay(self, below: dict[str, Any], above: Mapping[str, Any], document: Document, at: Key) -> None:
        for name, value in above.items():
            key, held = (*at, name), below.get(name)
            self._origins[key] = document, key
            if key in _ADDING_LISTS:
                held = below.setdefault(name, [])
                for position, item in enumerate(value if isinstance(value, list) else [value]):
                    self._origins[*key, len(held)] = document, (*key, position)
                    held.append(item)
            elif isinstance(value, dict):
                below[name] = held if isinstance(held, dict) else {}
                self._overlay(below[name], value, document, key)
            else:
                below[name] = value


def _included_paths(document: Document, environment: Mapping[str, str]) -> list[Path]:
    """Every command needs the variables of `include`, since any setting may be in those files."""
    tables, faults = expand_variables({"include": document.tables.get("include", [])}, environment)
    checker = Checker(lambda _: document.folder)
    paths = checker.check(tables["include"], tuple[FilePath, ...], ("include",))
    if faults or checker.faults:
        raise document.error(faults or checker.faults)
    return [Path(path) for path in paths]

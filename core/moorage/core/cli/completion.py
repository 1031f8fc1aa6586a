"""Shell completion: of commands, flags and the names of models."""

import os
from argparse import Action, ArgumentParser

from moorage.core.config.loading import Startup
from moorage.core.types.extensions import Command, Invocation

_NAMES_A_MODEL = ("model", "models", "source")


def answer_shell(parser: ArgumentParser, startup: Startup | None) -> None:
    """If a shell ran this process to complete a word, answer it and exit."""
    if "_ARGCOMPLETE" not in os.environ:
        return
    import argcomplete
    from argcomplete.completers import FilesCompleter

    from moorage.core.serving.resolver import Resolver

    def complete(prefix: str, action: Action, **_: object) -> list[str]:
        if startup is None or action.dest not in _NAMES_A_MODEL or prefix.startswith((".", "/", "~")):
            return list(FilesCompleter()(prefix))
        models, _problems = Resolver(startup.config, startup.plugins, startup.unset).list_models()
        return [model.name for model in models]

    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=complete)  # type: ignore[arg-type]


async def _print_script(invocation: Invocation) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["moorage"], shell=invocation.args.shell))
    return 0


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "powershell"))


COMMAND = Command(
    name="completion",
    help="print the script for a shell's completion",
    run=_print_script,
    configure=_configure,
)

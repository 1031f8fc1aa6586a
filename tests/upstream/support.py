import json
import sys
from pathlib import Path

import psutil

from tests.core import talk


def standin(name, *words, keys=""):
    command = [sys.executable, str(Path(__file__).with_name("standin.py")), "{port}", *words]
    return f"\n[models.{name}]\ncommand = {json.dumps(command)}\n{keys}\n"


def sent(server, model):
    """What the stand-in knows of a request, and of itself."""
    return json.loads(talk.text_of(talk.chat(server, model, "hi")))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

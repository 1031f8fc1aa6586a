"""Installs the toy engine, and writes models for it."""

import json
from pathlib import Path

from moorage.sdk.testing import install_plugin


class Toy:
    def __init__(self, folder):
        self.folder = folder
        self.env = install_plugin(folder, "toy", Path(__file__).with_name("toy_engine.py").read_text())

    def model(self, name, settings="", **spec):
        """Write a model, and return its table for the config."""
        path = self.folder / f"{name}.toy"
        path.write_text(json.dumps(spec))
        return f'\n[models.{name}]\nsource = "{path}"\n{settings}\n'

"""A real server on a simulated machine, and the questions that these tests ask of it."""

import ctypes
import json
import os

from moorage.sdk import GIB
from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.rig import Card

RTX_3090 = Card(name="NVIDIA GeForce RTX 3090", free=int(23.4 * GIB))

_DROP_CAPABILITY, _FILE_CAPABILITIES = 24, (1, 2)  # PR_CAPBSET_DROP; CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None


def obey_file_modes():
    """Makes root as bound by permissions as a service user is. It changes nothing for anyone else."""
    for capability in _FILE_CAPABILITIES:
        _LIBC.prctl(_DROP_CAPABILITY, capability, 0, 0, 0)


def config_for(rig, model=None, timeout="60s", **models):
    """`auto` and `strict` are `model` under the two policies. Each keyword is one more, with those lines."""
    root = json.dumps(str(rig.root))
    text = f"""
[server]
spare_child = false
[backends]
paths = [{json.dumps(str(rig.backends))}]
probe_timeout = "{timeout}"
[plugins.cuda]
root = {root}
[plugins.rocm]
root = {root}
[defaults]
threads = 1
context = 512
"""
    tables = {"auto": "", "strict": 'placement = "gpu"', **models} if model else {}
    return text + "".join(
        f"[models.{n}]\nsource = {json.dumps(str(model))}\n{lines}\n" for n, lines in tables.items()
    )


class Harbour(LiveServer):
    def __init__(self, rig, config, home, **variables):
        super().__init__(config, home, rig.environment | variables, preexec_fn=obey_file_modes)
        self.rig = rig

    def inventory(self):
        return self.http.get("/moorage/devices").raise_for_status().json()

    def health(self):
        return self.http.get("/health").json()

    def ask(self, model, tokens=2):
        options = {"num_predict": tokens, "temperature": 0}
        body = {"model": model, "prompt": "The capital of France is", "raw": True, "options": options}
        return self.http.post("/api/generate", json=body | {"stream": False})

    def loaded(self):
        (model,) = self.http.get("/api/ps").json()["models"]
        return model

    def unload(self):
        for model in self.http.get("/api/ps").json()["models"]:
            self.http.post("/api/generate", json={"model": model["name"], "keep_alive": 0}).raise_for_status()


def gpus(inventory):
    return [device for device in inventory["devices"] if device["id"] != "cpu"]


def faults(*holders):
    return [problem for holder in holders for problem in holder["problems"] if problem["severity"] == "fault"]


def fault_codes(*holders):
    return {problem["code"] for problem in faults(*holders)}

"""Advice on systems that the prebuilt wheels were not built for, and what Windows does otherwise."""

import asyncio
import re
import subprocess
import sys

import pytest

from moorage.core.process.child import Child
from moorage.plugins.llama.backends import wheels
from moorage.plugins.llama.backends.cuda import builds as cuda
from moorage.plugins.llama.backends.install.choosing import choose_kinds, choose_wheels
from moorage.plugins.llama.backends.rocm import builds as rocm
from moorage.plugins.upstream.program import Program
from moorage.plugins.upstream.settings import UpstreamSettings
from moorage.sdk import Config, MoorageError
from moorage.sdk.testing import run_cli
from moorage.sdk.testing.rig import Card
from tests.backends.test_install import inventory_of


def commands_in(text):
    return re.findall(r"`moorage backend (.*?)`", text)


def glibc(minor, machine="x86_64"):
    return [f"manylinux_2_{each}_{machine}" for each in range(minor, 16, -1)]


@pytest.mark.parametrize(
    ("tags", "for_nvidia", "for_amd"),
    [
        (glibc(35), ["install cuda", "build cuda"], ["install", "build rocm"]),
        (glibc(34), ["build cuda", "install vulkan"], ["build rocm", "install vulkan"]),
        (glibc(39, "aarch64"), ["build cuda"], ["build rocm"]),
        (["musllinux_1_2_x86_64"], ["build cuda"], ["build rocm"]),
        (["win_amd64"], ["install cuda", "build cuda"], ["build rocm", "install vulkan"]),
    ],
)
def test_only_commands_that_can_work_here_are_advised(monkeypatch, tags, for_nvidia, for_amd):
    monkeypatch.setattr(wheels, "platform_tags", lambda: tags)
    nvidia, amd = inventory_of(("cuda:0", "9.0"), ("rocm:0", "gfx1100")).devices
    for card, expected in ((cuda.advised([nvidia], "12.8")[0], for_nvidia), (rocm.advised(amd), for_amd)):
        assert commands_in(card.setup) == expected
        assert bool(card.setup_command) == expected[0].startswith("install")


def test_install_looks_for_no_wheel_that_this_system_cannot_run(monkeypatch):
    inventory = inventory_of(("cuda:0", "9.0"))
    monkeypatch.setattr(wheels, "platform_tags", lambda: glibc(34))
    assert list(choose_kinds(inventory)) == ["vulkan"]
    monkeypatch.setattr(wheels, "platform_tags", lambda: glibc(39, "aarch64"))
    assert list(choose_kinds(inventory)) == ["cuda"]
    for kind in ("cuda", "vulkan"):
        with pytest.raises(MoorageError, match=f"need x86-64.*`moorage backend build {kind}`"):
            choose_wheels(kind, None, inventory)


def test_doctor_on_an_older_glibc_advises_a_build(rig, tmp_path):
    """PEP 600 lets a system say, by this module, which wheels it can run."""
    (tmp_path / "_manylinux.py").write_text("def manylinux_compatible(_, minor, arch): return minor <= 34")
    rig.plug(Card())
    env = rig.environment | {"PYTHONPATH": str(tmp_path)}
    said = " ".join(run_cli("doctor", home=tmp_path, config=rig.config, env=env).stdout.split())
    assert "glibc 2.35" in said and "backend build cuda" in said and "install cuda" not in said


@pytest.mark.parametrize(
    ("platform", "command", "program"),
    [
        ("win32", r"C:\llama\server.exe --port {port}", r"C:\llama\server.exe"),
        ("win32", r'"\\box\My Tools\server.exe" --port {port}', r"\\box\My Tools\server.exe"),
        ("linux", "/my\\ tools/server \\\n --port {port} # a remark", "/my tools/server"),
    ],
)
def test_a_backslash_in_a_command_is_an_escape_except_on_windows(monkeypatch, platform, command, program):
    monkeypatch.setattr(sys, "platform", platform)
    assert UpstreamSettings(command=(command,)).arguments == [program, "--port", "{port}"]


async def test_on_windows_children_get_a_process_group_that_ctrl_c_does_not_reach(monkeypatch, tmp_path):
    async def refuse(*_, creationflags, **__):
        raise OSError(f"flags {creationflags:#x}")

    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(asyncio, "create_subprocess_exec", refuse)
    for start in (Child.spawn(Config(home="")), Program.start(["server"], {}, tmp_path)):
        with pytest.raises(OSError, match="flags 0x200"):
            await start

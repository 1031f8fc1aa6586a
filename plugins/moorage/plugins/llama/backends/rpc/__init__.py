"""Devices on other machines, reached through ggml's RPC backend, and the worker that offers them."""

from argparse import ArgumentParser
from collections.abc import Sequence

from moorage.plugins.llama.backends.rpc.settings import RpcSettings
from moorage.sdk import Backend, Command, Config, Device, Discovery, Invocation, Manifest, hookimpl

manifest = Manifest(settings=RpcSettings)


@hookimpl
def moorage_discover_devices(config: Config) -> Discovery | None:
    settings = config.plugin_settings("rpc", RpcSettings)
    if not settings.workers:
        return None
    from moorage.plugins.llama.backends.rpc.provider import discover

    return discover(settings)


@hookimpl
def moorage_find_backends(config: Config, devices: Sequence[Device]) -> Sequence[Backend]:
    from moorage.plugins.llama.backends.rpc.backends import find

    return find(config, devices)


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    summary = "offer this machine's devices to a server on another"
    return [Command(name="worker", help=summary, run=_run_worker, configure=_configure_worker)]


def _configure_worker(parser: ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="the address to listen on (127.0.0.1:50052)")
    parser.add_argument(
        "--device",
        action="append",
        metavar="ID",
        help="a device to offer, by id or UUID; may be repeated (default: every GPU, or else the CPU)",
    )


async def _run_worker(invocation: Invocation) -> int:
    from moorage.plugins.llama.backends.rpc.worker.command import run

    return await run(invocation)

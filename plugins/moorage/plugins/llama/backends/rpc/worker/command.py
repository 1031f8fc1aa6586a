"""Starts a worker, and runs it until it is told to stop."""

import asyncio
import ipaddress
import signal
import socket
from contextlib import aclosing, suppress
from pathlib import Path

from moorage.plugins.llama.backends.rpc.settings import RpcSettings, parse_address
from moorage.plugins.llama.backends.rpc.worker.cache import WeightCache
from moorage.plugins.llama.backends.rpc.worker.offer import choose_offer
from moorage.plugins.llama.backends.rpc.worker.pool import Pool
from moorage.plugins.llama.backends.rpc.worker.supervisor import Supervisor
from moorage.plugins.llama.bindings.workers import hide_workers
from moorage.sdk import Invocation, MoorageError, format_bytes, log
from moorage.sdk.terminal import set_log_level


async def run(invocation: Invocation) -> int:
    config, args = invocation.config, invocation.args
    settings = config.plugin_settings("rpc", RpcSettings).worker
    set_log_level(config.server.log_level)
    hide_workers()  # a worker offers only its own devices; and its config may well name this very worker
    with _bind(*parse_address(args.listen or settings.listen)) as listener:
        async with invocation.host() as host:
            inventory = await host.inventory()
            offer = choose_offer(config, inventory, args.device or settings.devices, settings.threads)
            cache = WeightCache(Path(config.home, "worker-cache"), settings.cache)
            async with aclosing(Pool(host, offer, cache)) as pool:
                supervisor = Supervisor(host, offer, pool, settings.connections)
                server = await asyncio.start_server(supervisor.serve, sock=listener, limit=2**20)
                address, port = listener.getsockname()
                for device in offer.devices:
                    print(f"Offering {device.id} ({device.name}), {format_bytes(device.free_bytes)} free.")
                print(f"Listening on {address}:{port}.", flush=True)
                _warn_if_exposed(address)
                try:
                    await _until_terminated()
                finally:
                    server.close()
    return 0


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))  # IPv4, as the engine's client knows nothing else
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded
        raise MoorageError(
            f"The worker cannot listen on {host}:{port}: {error}.", "Choose another address with --listen."
        ) from error


def _warn_if_exposed(address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback:
        log.warning(
            "worker_exposed",
            message="RPC has no authentication or encryption: whoever reaches this port may be able to run "
            "code as this user.",
            remedy="Listen on loopback, and reach the worker through a tunnel.",
        )


async def _until_terminated() -> None:
    stop = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows, where Ctrl-C cancels the command instead
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()

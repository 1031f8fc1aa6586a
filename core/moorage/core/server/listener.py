"""The listening socket, and Hypercorn's settings for it."""

import errno
import logging
import socket
import ssl

import hypercorn

from moorage.core.config.address import format_address, parse_listen
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.logs import log
from moorage.core.types.settings import Config

_BACKLOG = 1024
_LAST_WRITES_SECONDS = 2  # after draining, only the terminal events are left to send
_LONGEST_TIMEOUT_SECONDS = 86400
_IDLE_SECONDS = 10
"""Short, because Hypercorn holds a connection's descriptor this long even after the client has closed it."""


def listen(address: str, slow_client: float) -> socket.socket:
    host, port = parse_listen(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise _cannot_listen(format_address(host, port), error) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # the kernel drops a client that has stopped reading
        milliseconds = int(min(slow_client, _LONGEST_TIMEOUT_SECONDS) * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def hypercorn_config(config: Config, listener: socket.socket) -> hypercorn.Config:
    """Hypercorn takes the socket over."""
    settings = hypercorn.Config()
    settings.certfile, settings.keyfile = config.server.tls_certificate, config.server.tls_key
    if settings.ssl_enabled:
        _check_tls(settings)
    settings.bind = [f"fd://{listener.detach()}"]
    settings.backlog = _BACKLOG
    settings.include_server_header = False
    settings.keep_alive_timeout = min(config.limits.slow_client, _IDLE_SECONDS)
    settings.graceful_timeout = _LAST_WRITES_SECONDS
    settings.errorlog = logging.Logger("hypercorn", logging.WARNING)
    settings.errorlog.addHandler(_Forward())
    return settings


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.warning("http_trouble", message=record.getMessage(), exc_info=record.exc_info)


def _check_tls(settings: hypercorn.Config) -> None:
    try:
        settings.create_ssl_context()
    except (OSError, ssl.SSLError) as error:
        raise ConfigError(
            f"TLS cannot be set up from {settings.certfile} and {settings.keyfile}: {error}.",
            "Give a readable PEM certificate and its key as `tls_certificate` and `tls_key`.",
        ) from error


def _cannot_listen(address: str, error: OSError) -> MoorageError:
    if error.errno == errno.EADDRINUSE:
        return MoorageError(
            f"{address} is already in use.",
            "Stop the server that is listening there, or choose another port with --listen.",
        )
    reason = (error.strerror or str(error)).partition(" (while")[0]
    return MoorageError(
        f"Cannot listen on {address}: {reason}.", "Give an address of this machine, and a port above 1023."
    )

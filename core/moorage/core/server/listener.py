"""The listening socket, and Hypercorn's settings for it."""

import errno
import logging
import socket
import ssl
import sys

import hypercorn

from moorage.core.config.address import format_address, parse_listen
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.logs import log
from moorage.core.types.settings import Config

_BACKLOG = 1024
_IDLE_SECONDS = 10


def listen(address: str) -> socket.socket:
    host, port = parse_listen(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise _cannot_listen(format_address(host, port), error) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def hypercorn_config(config: Config) -> hypercorn.Config:
    settings = hypercorn.Config()
    settings.certfile, settings.keyfile = config.server.tls_certificate, config.server.tls_key
    if settings.ssl_enabled:
        _check_tls(settings)
    settings.backlog = _BACKLOG
    settings.include_server_header = False
    settings.keep_alive_timeout = _IDLE_SECONDS
    settings.keep_alive_max_requests = sys.maxsize  # at the limit, HTTP/2 replies under way are lost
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

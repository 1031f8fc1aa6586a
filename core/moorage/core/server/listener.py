"""The listening socket, and Hypercorn's settings for it."""

import errno
import logging
import socket
import ssl
import sys
from contextlib import suppress

import hypercorn

from moorage.core.config.address import format_address, parse_listen
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.logs import log
from moorage.core.types.settings import ServerSettings

_BACKLOG = 1024
_IDLE_SECONDS = 10
_DESCRIPTORS = 10240  # the most that every macOS takes


def raise_descriptor_limit() -> None:
    """Each waiting request holds a socket, and a shell's soft limit may be less than the queue."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(address: str) -> socket.socket:
    host, port = parse_listen(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise cannot_listen(format_address(host, port), error) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def tls_context(server: ServerSettings, context: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
    """A new context, or the one given, with the certificate as it is now on disk."""
    if not server.tls_certificate:
        return None
    settings = hypercorn.Config()
    settings.certfile, settings.keyfile = server.tls_certificate, server.tls_key
    settings.keyfile_password = ""  # or OpenSSL would ask for one on the terminal
    try:
        if context:
            context.load_cert_chain(server.tls_certificate, server.tls_key, "")
        return context or settings.create_ssl_context()
    except OSError as error:
        raise ConfigError(
            f"TLS cannot be set up from {server.tls_certificate} and {server.tls_key}: {error}.",
            "Give a readable PEM certificate and its unencrypted key as `tls_certificate` and `tls_key`.",
        ) from error


def hypercorn_config() -> hypercorn.Config:
    settings = hypercorn.Config()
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


def cannot_listen(address: str, error: OSError) -> MoorageError:
    if error.errno == errno.EADDRINUSE:
        return MoorageError(
            f"{address} is already in use.",
            "Stop the server that is listening there, or choose another port with --listen.",
        )
    reason = (error.strerror or str(error)).partition(" (while")[0]
    return MoorageError(
        f"Cannot listen on {address}: {reason}.", "Give an address of this machine, and a port above 1023."
    )

"""One certificate for the HTTP and gRPC ports."""

import codecs
import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from jaxserve.errors import InvalidInputError
from jaxserve.server.options import ServerOptions


def load(options: ServerOptions) -> tuple[ssl.SSLContext, grpc.ServerCredentials] | tuple[None, None]:
    if options.ssl_certfile is None:
        return None, None
    chain = _read("ssl_certfile", options.ssl_certfile)
    key = _read("ssl_keyfile", options.ssl_keyfile) if options.ssl_keyfile else chain
    authorities = _read("ssl_ca_certs", options.ssl_ca_certs) if options.ssl_ca_certs else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password=_no_password)
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"ssl_certfile and ssl_keyfile must be a PEM certificate and its private key ({error.reason or 'not PEM'})"
        ) from None
    if authorities is not None:
        try:
            context.load_verify_locations(options.ssl_ca_certs)
        except ssl.SSLError:
            raise InvalidInputError("ssl_ca_certs must hold PEM certificates") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context, grpc.ssl_server_credentials([(key, chain)], authorities, authorities is not None)


def for_context_peers(options: ServerOptions) -> grpc.ChannelCredentials | None:
    """A server that has TLS calls with TLS too, and shows its certificate to a peer that asks."""
    authorities = _read("kv_ca_certs", options.kv_ca_certs) if options.kv_ca_certs else None
    if authorities is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(options.kv_ca_certs)
        except ssl.SSLError:
            raise InvalidInputError("kv_ca_certs must hold PEM certificates") from None
    if options.ssl_certfile is None:
        return None if authorities is None else grpc.ssl_channel_credentials(authorities)
    chain = _read("ssl_certfile", options.ssl_certfile)
    key = _read("ssl_keyfile", options.ssl_keyfile) if options.ssl_keyfile else chain
    return grpc.ssl_channel_credentials(authorities, key, chain)


def _read(name: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)  # which OpenSSL skips, and gRPC does not
    except OSError as error:
        raise InvalidInputError(f"{name} {path!r} cannot be read: {error.strerror}") from None


def _no_password() -> NoReturn:
    raise InvalidInputError("the key of ssl_keyfile is encrypted, and gRPC cannot use such a key")

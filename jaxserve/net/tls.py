"""One certificate for the HTTP and gRPC ports, and for split serving."""

import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from jaxserve import files
from jaxserve.errors import InvalidInputError
from jaxserve.net.options import NetOptions

_MOST_BYTES = 1 << 24


def load(options: NetOptions) -> tuple[ssl.SSLContext, grpc.ServerCredentials] | tuple[None, None]:
    if options.ssl_certfile is None:
        return None, None
    chain = _read("ssl_certfile", options.ssl_certfile)
    key = _read("ssl_keyfile", options.ssl_keyfile) if options.ssl_keyfile else chain
    authorities = _read("ssl_ca_certs", options.ssl_ca_certs) if options.ssl_ca_certs else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password=_no_password)
    except ssl.SSLError as error:
        names = " and ".join(map(repr, filter(None, (options.ssl_certfile, options.ssl_keyfile))))
        raise InvalidInputError(
            f"ssl_certfile and ssl_keyfile must be a PEM certificate and its private key, got {names} "
            f"({error.reason or 'not PEM, or there is a blank line inside a block'})"
        ) from None
    if authorities is not None:
        try:
            context.load_verify_locations(options.ssl_ca_certs)
        except ssl.SSLError:
            raise InvalidInputError(f"ssl_ca_certs must hold PEM certificates, got {options.ssl_ca_certs!r}") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context, grpc.ssl_server_credentials([(key, chain)], authorities, authorities is not None)


def for_context_peers(options: NetOptions, kv_ca_certs: str | None) -> ssl.SSLContext | None:
    """A server that has TLS calls with TLS too, and shows its certificate to a peer that asks."""
    if not kv_ca_certs and options.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if kv_ca_certs:
        _read("kv_ca_certs", kv_ca_certs)
        try:
            context.load_verify_locations(kv_ca_certs)
        except ssl.SSLError:
            raise InvalidInputError(f"kv_ca_certs must hold PEM certificates, got {kv_ca_certs!r}") from None
    else:
        context.load_default_certs()
    if options.ssl_certfile is not None:  # which `load` has checked
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password=_no_password)
    return context


def _read(name: str, path: str) -> bytes:
    """With no BOM, which OpenSSL skips and gRPC does not."""
    return files.read_text(Path(path), f"{name} {path!r} (a PEM file)", _MOST_BYTES).encode()


def _no_password() -> NoReturn:
    raise InvalidInputError("the key of ssl_keyfile is encrypted, and gRPC cannot use such a key")

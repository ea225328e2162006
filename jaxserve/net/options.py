"""The options of `jaxserve serve` that say where it listens."""

from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import option
from jaxserve.errors import InvalidInputError

DEFAULT_PORTS = {"port": 8000, "grpc_port": 8001, "metrics_port": 8002}


@dataclass(frozen=True, kw_only=True)
class NetOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for every one.")
    port: int | None = option(None, "The HTTP port; 0 takes a free one. Default: 8000.")
    grpc_port: int | None = option(None, "The gRPC port. Default: 8001.")
    metrics_port: int | None = option(None, "A port for /metrics and the probes alone, with no TLS. Default: 8002.")
    ssl_certfile: str | None = option(None, "A PEM certificate chain, for TLS on the HTTP and gRPC ports.")
    ssl_keyfile: str | None = option(None, "Its private key. Default: in the same file.")
    ssl_ca_certs: str | None = option(None, "The PEM authorities that clients' certificates must come from.")
    ssl_cert_reqs: int = option(0, "0 asks clients for no certificate; 2 requires one.")

    def __post_init__(self) -> None:
        checks.text("host", self.host, 255)
        for name in DEFAULT_PORTS:
            checks.integer(name, getattr(self, name) or 0, 0, 65535)
        checks.one_of("ssl_cert_reqs", self.ssl_cert_reqs, (0, 2))
        if bool(self.ssl_cert_reqs) != bool(self.ssl_ca_certs):
            raise InvalidInputError("to check clients' certificates, give both ssl_ca_certs and ssl_cert_reqs 2")
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise InvalidInputError("ssl_keyfile and ssl_ca_certs need ssl_certfile")

"""The flags of `jaxserve serve` that split prefill from decode."""

import re
from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.errors import InvalidInputError
from jaxserve.net.options import NetOptions
from jaxserve.request import Request

_MOST_PEERS = 256
_PEER = re.compile(r"(?:[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]):([0-9]{1,5})")


@dataclass(frozen=True, kw_only=True)
class SplitOptions(NetOptions):
    kv_role: str | None = option(None, "context computes prompts for other servers, generation the outputs; or both.")
    kv_port: int | None = option(None, "The port on which generation servers get prompts' pages; 0 takes a free one.")
    context_peers: list[str] | None = option(None, "HOST:PORT of each context server's --kv-port.")
    kv_secret_file: str | None = option(None, "A file with the secret that context and generation servers share.")
    kv_ca_certs: str | None = option(None, "The PEM authorities of the context peers' certificates, for TLS to them.")
    kv_transfer_timeout: float = option(30.0, "Seconds that pages stay unclaimed, and that a peer may be silent.")

    def __post_init__(self) -> None:
        super().__post_init__()
        role, listens, calls = self.kv_role, self.kv_port is not None, bool(self.context_peers)
        checks.one_of("--kv-role", role, (None, "context", "generation", "both"))
        checks.integer("--kv-port", self.kv_port or 0, 0, 65535)
        checks.number("--kv-transfer-timeout", self.kv_transfer_timeout, 0, 86400, above_low=True)
        for peer in checks.items("--context-peers", self.context_peers or (), _MOST_PEERS):
            if not (parts := _PEER.fullmatch(peer)) or not 0 < int(parts[1]) < 65536:
                checks.refuse("each of --context-peers", "HOST:PORT", peer)
        for name, given, needing in (("kv_port", listens, "context"), ("context_peers", calls, "generation")):
            if given and role not in (needing, "both"):
                raise InvalidInputError(f"{flag(name)} needs --kv-role {needing} or both")
            if role == needing and not given:
                raise InvalidInputError(f"--kv-role {role} needs {flag(name)}")
        if (listens or calls) != (self.kv_secret_file is not None):
            raise InvalidInputError("--kv-secret-file must be given with --kv-port or --context-peers, and only then")
        if self.kv_ca_certs is not None and not calls:
            raise InvalidInputError("--kv-ca-certs needs --context-peers")
        if role is None and self.kv_transfer_timeout != SplitOptions.kv_transfer_timeout:
            raise InvalidInputError("--kv-transfer-timeout needs --kv-role")

    def check_role(self, request: Request) -> None:
        keeps = request.handover is not None and request.handover.keep
        if self.kv_role == "context" and not keeps:
            raise InvalidInputError(
                "this server has --kv-role context and only computes prompts: send requests to a generation server"
            )
        if self.kv_role == "generation" and keeps:
            raise InvalidInputError("this server has --kv-role generation: send context_only to a context server")

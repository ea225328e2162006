"""The policy, as a request router of Ray Serve's. It runs in the gateway's process, on a thread of Ray's."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from jaxserve.replicas.policy import Sent, rank
from jaxserve.replicas.seats import Call


class PrefixRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sent: dict[ReplicaID, Sent] = {}  # the one that was chosen longest ago is first, and so wins a tie
        # Ray's own counts lag: every call of a burst would find the same replica idle.
        self._open: dict[Call, ReplicaID] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the first that answers."""
        if pending_request is None or not candidate_replicas:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        (call,), replicas = pending_request.args, {replica.replica_id: replica for replica in candidate_replicas}
        kept = {one: sent for one, sent in self._sent.items() if one in replicas}
        self._sent = {one: Sent() for one in replicas if one not in kept} | kept
        self._open = {other: one for other, one in self._open.items() if not other.over and other is not call}
        loads, held = Counter(self._open.values()), {one: sent.held(call.marks) for one, sent in self._sent.items()}
        best = sorted(rank({one: loads[one] for one in held}, held), key=lambda one: one.unique_id == call.avoid)
        self._open[call], self._sent[best[0]] = best[0], self._sent.pop(best[0])
        return [[replicas[one]] for one in best]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        (call,) = pending_request.args
        self._open[call] = replica_id
        if replica_id in self._sent:
            self._sent[replica_id].add(call.marks)

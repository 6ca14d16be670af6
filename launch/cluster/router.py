"""Adds the gateway's preference to Ray Serve's choice of a replica."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from rapidmoe.launch.cluster.messages import Affinity

# A conversation leaves the replica that holds its prefix once that has this many more open requests than another.
_MAX_IMBALANCE = 8


class AffinityRouter(RequestRouter):
    """Ranks the replicas for a request. Ray Serve takes the first rank that has room, and its least busy replica."""

    _turn = 0

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        affinity = Affinity()
        if pending_request:
            pending_request.routing_context.should_backoff = True  # Ray would otherwise try again without a pause.
            affinity, _ = pending_request.args
        replicas = [replica for replica in candidate_replicas if replica.replica_id.unique_id not in affinity.avoided]
        holders = [replica for replica in replicas if replica.replica_id.unique_id == affinity.replica]
        if not holders:
            return [self._rotated(replicas)]
        if affinity.is_required:
            return [holders]
        if self._open_requests(holders[0]) - min(map(self._open_requests, replicas)) >= _MAX_IMBALANCE:
            return [replicas]
        return [holders, replicas]

    def _rotated(self, replicas: list[RunningReplica]) -> list[RunningReplica]:
        """Puts each replica first in turn. Ray takes the first of equals, and its counts lag behind a burst."""
        self._turn = (self._turn + 1) % max(len(replicas), 1)
        return replicas[self._turn :] + replicas[: self._turn]

    def _open_requests(self, replica: RunningReplica) -> int:
        """Returns the count that Ray has seen lately, or 0 if it has seen none."""
        return self.replica_queue_len_cache.get(replica.replica_id) or 0

import pytest

from rapidmoe.launch.cluster.shares import HostResources, replica_share, usable_hosts
from rapidmoe.launch.planning import Hardware
from rapidmoe.protocols.errors import RapidMoEError


def host(cpus, gpus, memory_gib):
    return HostResources(cpus=cpus, gpus=gpus, memory_bytes=memory_gib << 30)


HEAD, LARGE, SMALL = host(4, 0, 16), host(64, 8, 512), host(32, 4, 256)


def share(hosts, replicas, **flags):
    return replica_share(usable_hosts(hosts, Hardware(**flags)), replicas, Hardware(**flags))


@pytest.mark.parametrize(
    ("hosts", "replicas", "flags", "expected"),
    [
        ([HEAD, SMALL, LARGE], 1, {}, LARGE),
        ([HEAD, SMALL, LARGE], 2, {}, SMALL),
        ([LARGE, LARGE], 3, {}, SMALL),
        ([HEAD], 2, {}, host(2, 0, 8)),
        ([HEAD, LARGE], 2, {"gpus": 0}, HEAD),
        ([LARGE], 2, {"devices": ["cuda:0", "cuda:0", "cpu"]}, host(32, 1, 256)),
        ([LARGE, SMALL], 3, {"gpus": 4, "cores": 32, "memory": 256 << 30}, SMALL),
    ],
)
def test_replicas_share_the_hosts_evenly_unless_flags_say_otherwise(hosts, replicas, flags, expected):
    assert share(hosts, replicas, **flags) == expected


@pytest.mark.parametrize(
    ("replicas", "flags"), [(5, {}), (2, {"gpus": 3}), (2, {"cores": 17}), (1, {"memory": 1 << 40})]
)
def test_replicas_that_ray_could_never_place_are_refused(replicas, flags):
    with pytest.raises(RapidMoEError, match=f"not for {replicas}. Its hosts offer 32 CPUs, 4 GPUs and 256"):
        share([HEAD, SMALL], replicas, **flags)

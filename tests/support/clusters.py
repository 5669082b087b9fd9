from dataclasses import replace

from plait.cost.cluster import CPU_CORE, Cluster


def cores(count, memory=2**33):
    return Cluster.of(replace(CPU_CORE, memory=memory), count, count)

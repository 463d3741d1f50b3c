"""The cost model of one job: its layers, its network and its memory limits, from a profile or a datasheet."""

from realplan.planner.cost.layers import LayerCosts
from realplan.planner.cost.network import Network
from realplan.planner.cost.profile import Profile
from realplan.planner.cost.roofline import Roofline
from realplan.planner.spec.job import Job
from realplan.planner.spec.shape import Shape
from realplan.planner.spec.units import GIB


class CostModel:
    def __init__(self, job: Job, profile: Profile | None = None) -> None:
        self.job = job
        self.profile = profile
        self.network = Network(job.cluster, profile.links if profile else ())
        self._layers: dict[tuple[str, int], LayerCosts] = {}

    def layers(self, model: str, tp: int) -> LayerCosts:
        if (model, tp) not in self._layers:
            shape = self.job.shapes[model]
            tables = self.profile.tables_of(shape) if self.profile else None
            self._layers[model, tp] = LayerCosts(roofline_of(self.job, shape, tp), tables or ())
        return self._layers[model, tp]

    @property
    def host_memory_bytes(self) -> float:
        """Of one node."""
        cluster, measured = self.job.cluster, self.profile.host_memory_gib if self.profile else None
        return GIB * (cluster.host_memory_gib or measured or cluster.datasheet.host_memory_gib)

    @property
    def memory_bytes(self) -> float:
        """Of one device. CPU devices share three quarters of their host, and leave the rest to what they offload."""
        cluster, measured = self.job.cluster, self.profile.memory_gib if self.profile else None
        if cluster.is_cpu and not cluster.memory_gib:
            return 0.75 * self.host_memory_bytes / cluster.devices_per_node
        return GIB * (cluster.memory_gib or measured or cluster.datasheet.memory_gib)


def roofline_of(job: Job, shape: Shape, tp: int) -> Roofline:
    return Roofline.of(shape, tp, job.value_bytes, job.cluster.datasheet, job.cluster.is_cpu)

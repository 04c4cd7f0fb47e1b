"""How a tensor is held, when the batch is cut into shards."""

import dataclasses
import enum


class Unsharded(enum.Enum):
    REPLICATED = "the same everywhere, as the weights are"
    PARTIAL = "a piece for each shard, whose sum is the tensor, as for a weight's gradient"


@dataclasses.dataclass(frozen=True)
class Sharded:
    """A piece for each shard, along an axis whose size is a multiple of the batch's.

    Attributes:
        axis: For a tensor list, it is that of the stacked elements.
        blocks: How often the axis runs through the batch. With two batches joined, as a GAN's real
            and generated images are, a shard has its rows of the first and then of the second.
    """

    axis: int
    blocks: int = 1

    def along(self, axis: int) -> "Sharded":
        return Sharded(axis, self.blocks)


Placement = Unsharded | Sharded
REPLICATED, PARTIAL = Unsharded.REPLICATED, Unsharded.PARTIAL
ROWS = Sharded(0)

"""How a tensor is held, when the batch is cut into shards."""

import dataclasses
import enum


class Uncut(enum.Enum):
    WHOLE = "the same everywhere, as the weights are"
    PARTS = "a piece for each shard, whose sum is the tensor, as for a weight's gradient"


@dataclasses.dataclass(frozen=True)
class Cut:
    """A piece for each shard, along an axis whose size is a multiple of the batch's.

    Attributes:
        axis: For a tensor list, it is that of the stacked elements.
        blocks: How often the axis runs through the batch. With two batches joined, as a GAN's real
            and generated images are, a shard has its rows of the first and then of the second.
    """

    axis: int
    blocks: int = 1

    def along(self, axis: int) -> "Cut":
        return Cut(axis, self.blocks)


Layout = Uncut | Cut
WHOLE, PARTS = Uncut.WHOLE, Uncut.PARTS
ROWS = Cut(0)

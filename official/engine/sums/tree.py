"""The fixed order in which `--deterministic` adds up the gradients of a step's micro-batches.

Adding floats rounds, so (a + b) + c is not a + (b + c), and each layout would group the terms in
its own way. Here the grouping depends only on their number: the total is the sum of the first half
plus that of the second, and so on down. Each node of that tree is a range of micro-batches.

A replica adds up the subtrees that lie within its local batch. With 8 micro-batches on 3 replicas:

    replica 0     replica 1     replica 2
    (0 + 1)  2    3  (4 + 5)    (6 + 7)        total = ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7))
"""

from collections.abc import Mapping
from typing import Any

from official.arithmetic import ceil_div
from official.datasets.order import Plan


def subtrees(plan: Plan, replica: int) -> list[range]:
    """The largest nodes of which `replica` has every micro-batch."""
    rows, size = plan.local_rows(replica), plan.micro_batch_size
    own = range(ceil_div(rows.start, size), ceil_div(rows.stop, size))

    def within(node: range) -> list[range]:
        if node.stop <= own.start or own.stop <= node.start:
            return []
        if own.start <= node.start and node.stop <= own.stop:
            return [node]
        first, second = _halves(node)
        return within(first) + within(second)

    return within(range(plan.num_micro_batches))


def slots(node: range, base: int = 0) -> list[int]:
    """How to add up `node` on a stack of partial sums, so that its own ends in the slot `base`.

    Each micro-batch has a slot. The sums from the top down to that slot are added to it, one after
    the other, and the result takes their place. For ((0 + 1) + (2 + 3)), the slots are 0, 0, 1, 0.
    """
    if len(node) == 1:
        return [base]
    first, second = _halves(node)
    return [*slots(first, base), *slots(second, base + 1)[:-1], base]


def total(node: range, sums: Mapping[range, Any]) -> Any:
    """Returns the sum of `node`, from the `sums` of subtrees that cover it."""
    if node in sums:
        return sums[node]
    first, second = _halves(node)
    return total(first, sums) + total(second, sums)


def _halves(node: range) -> tuple[range, range]:
    middle = ceil_div(len(node), 2)
    return node[:middle], node[middle:]

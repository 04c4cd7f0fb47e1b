"""From a traced graph to a program."""

from collections.abc import Sequence

from official.splitting import control_flow, costs, stages
from official.splitting.batch_norm import BatchNorms
from official.splitting.costs import Costs
from official.splitting.graph import Function
from official.splitting.placements import REPLICATED, ROWS, Placement
from official.splitting.program import Program
from official.splitting.splitter import CannotConvert, Options, Splitter
from official.splitting.stages import Tuning


def split(
    source: Function,
    fields: Sequence[Placement],
    batch_size: int,
    tuning: Tuning,
    norms_in_groups: bool = False,
    returns_rows: bool = False,
) -> tuple[Program, Costs]:
    """Returns a program that computes what `source` does.

    Args:
        source: What `importing.read` returns.
        fields: The placements of its first inputs, which are the batch. The others are whole.
        batch_size: That of the global batch. With 1, nothing is split.
        tuning: How the program is to run.
        norms_in_groups: As `BatchNorms` takes it.
        returns_rows: Whether outputs may be left in rows. Otherwise all are whole.
    """
    placements = [*fields, *[REPLICATED] * (len(source.inputs) - len(fields))]
    kept_whole = set(source.ops if batch_size == 1 else ())
    if tuning.compiles:
        kept_whole.update(op for op in source.ops if stages.draws(op) and not op.bodies)
    while True:
        composites = control_flow.COMPOSITES | BatchNorms(norms_in_groups).composites
        splitter = Splitter(source, placements, Options(batch_size, composites, kept_whole))
        splitter.with_rows.update(source.inputs[: len(fields)])
        try:
            splitter.run()
        except CannotConvert as error:  # A list is needed whole, so it must be made whole.
            assert error.tensor.op is not None
            kept_whole.add(error.tensor.op)
        else:
            break
    outputs = [
        splitter.get(
            tensor, ROWS if returns_rows and splitter.placement_of(tensor) == ROWS else REPLICATED
        )
        for tensor in source.outputs
    ]
    graph = Function(splitter.inputs, splitter.ops, outputs).pruned()
    spent = costs.of(graph, splitter.with_rows)
    return stages.as_program(graph, tuning), spent

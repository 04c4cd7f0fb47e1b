"""Cuts a split graph into stages, so that as few all-reduces as possible lie between them.

Stages alternate. Those with even numbers run once on each replica, on whole tensors. Those with odd
numbers run once for each shard, and end in an all-reduce. An op goes into the earliest that it can.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable

import tensorflow as tf

from official.splitting import messages
from official.splitting.definitions import Library
from official.splitting.graph import Function, Op, Tensor, predecessors
from official.splitting.placements import REPLICATED
from official.splitting.program import Message, Program, Stage
from official.splitting.splitter import ALL_REDUCE


@dataclasses.dataclass(frozen=True)
class Tuning:
    """These change speed and memory, and at most the rounding.

    Attributes:
        recomputes: A shard keeps no activations across an all-reduce, and computes them again.
        inlines: The stages become one graph, in which an all-reduce overlaps with other work.
        compiles: XLA compiles the stages that run on shards.
        compresses: The weights' gradients travel as float16.
    """

    recomputes: bool = False
    inlines: bool = False
    compiles: bool = False
    compresses: bool = False


def draws(op: Op) -> bool:
    """XLA would draw other random numbers than TensorFlow, so it must not compile such an op."""
    return op.is_random or any(draws(each) for body in op.bodies.values() for each in body.ops)


def as_program(graph: Function, tuning: Tuning) -> Program:
    """`graph` is pruned, and its last input is the shard."""
    schedule = _Schedule(graph, tuning)
    numbers: dict[Tensor, int] = collections.defaultdict(itertools.count().__next__)
    library = Library()
    stages = []
    for number, function in schedule.functions():
        on_shards = bool(number % 2)
        # XLA cannot take or give a tensor list.
        has_lists = any(t.dtype == tf.variant for t in (*function.inputs, *function.outputs))
        suits_xla = not (has_lists or any(map(draws, function.ops)))
        is_compiled = tuning.compiles and on_shards and suits_xla
        flags = {"_XlaMustCompile": is_compiled, "_noinline": is_compiled or not tuning.inlines}
        written = {state for op in function.ops for state in op.writes}
        stages.append(
            Stage(
                function=library.add(function, "stage", **{k: v for k, v in flags.items() if v}),
                on_shards=on_shards,
                inputs=[numbers[tensor] for tensor in function.inputs],
                outputs=[numbers[tensor] for tensor in function.outputs],
                dtypes=[tensor.dtype.name for tensor in function.outputs],
                messages=[
                    Message(numbers[each.part], numbers[each.total], each.part.static[0])
                    for each in schedule.sent[number]
                ],
                read_only=[
                    place
                    for place, tensor in enumerate(function.inputs)
                    if tensor.dtype == tf.resource and tensor not in written
                ],
                has_state=any(op.must_run or op.reads for op in function.ops),
                is_compiled=is_compiled,
            )
        )
    *inputs, shard = graph.inputs
    return Program(
        functions=[each.SerializeToString() for each in library.definitions.values()],
        stages=stages,
        inputs=[numbers[tensor] for tensor in inputs],
        shard=numbers[shard],
        outputs=[numbers[tensor] for tensor in graph.outputs],
        in_rows=[numbers[t] for t in (*inputs, *graph.outputs) if t.placement is not REPLICATED],
    )


def _next_on_shards(number: int) -> int:
    return number if number % 2 else number + 1


def _next_on_replicas(number: int) -> int:
    return number + 1 if number % 2 else number


class _Schedule:
    """Gives each op its stage. `sent` has what is all-reduced after each, by its number."""

    def __init__(self, graph: Function, tuning: Tuning) -> None:
        self._graph = graph
        self._recomputes = tuning.recomputes
        self._stage_of: dict[Op | None, int] = {None: 0}
        self._writes: dict[Tensor | None, list[int]] = collections.defaultdict(list)
        self.sent: dict[int, list[messages.Packed]] = collections.defaultdict(list)

        reductions = collections.defaultdict(list)
        waits_for = predecessors(graph.ops)
        for op in graph.ops:
            number = self._place(op, [*(t.op for t in op.inputs), *waits_for.get(op, ())])
            if op.type == ALL_REDUCE:
                reductions[number - 1].append(op)

        # Within a stage, unpacking comes first and packing last.
        packing, unpacking = [], []
        order = {op: index for index, op in enumerate(graph.ops)}
        for number, ops in reductions.items():
            ops.sort(key=lambda op: order.get(op.inputs[0].op, 0))  # type: ignore[arg-type]
            for packed in messages.pack(ops, tuning.compresses):
                self.sent[number].append(packed)
                self._stage_of |= dict.fromkeys(packed.packing, number)
                self._stage_of |= dict.fromkeys(packed.unpacking, number + 1)
                packing += packed.packing
                unpacking += packed.unpacking
        ops = [*unpacking, *(op for op in graph.ops if op.type != ALL_REDUCE), *packing]
        self._order = {op: index for index, op in enumerate(ops)}

    def _place(self, op: Op, earlier: Iterable[Op | None]) -> int:
        number = max((self._stage_of[each] for each in earlier), default=0)
        if op.type == ALL_REDUCE:
            number = _next_on_shards(number) + 1
        elif op.on_shards:
            number = _next_on_shards(number)
        elif op.writes:  # Other whole ops may follow a shard's shapes, and then run on each shard.
            number = _next_on_replicas(number)
        self._stage_of[op] = number
        for state in op.writes:
            self._writes[state].append(number)
        return number

    def functions(self) -> list[tuple[int, Function]]:
        """The stages that have anything to do, in order, each after its number."""
        wanted: dict[int, dict[Tensor, None]] = collections.defaultdict(dict)
        effects = collections.defaultdict(list)
        for op in self._order:
            if op.must_run:
                effects[self._stage_of[op]].append(op)
        parts = [each.part for packed in self.sent.values() for each in packed]

        def want(tensors: Iterable[Tensor]) -> None:
            for tensor in tensors:
                if tensor.op:
                    wanted[self._stage_of[tensor.op]][tensor] = None

        want([*self._graph.outputs, *parts])
        functions = []
        for number in range(max(self._stage_of.values()), -1, -1):
            if wanted[number] or effects[number]:
                function = self._function(number, list(wanted[number]), effects[number])
                want(function.inputs)
                functions.append((number, function))
        return functions[::-1]

    def _function(self, number: int, outputs: list[Tensor], effects: list[Op]) -> Function:
        ops = set(effects)
        inputs: dict[Tensor, None] = {}
        waiting = [*outputs, *(tensor for op in effects for tensor in op.inputs)]
        while waiting:
            tensor = waiting.pop()
            if tensor.op is None or not self._runs_in(tensor.op, number):
                inputs[tensor] = None
            elif tensor.op not in ops:
                ops.add(tensor.op)
                waiting += tensor.op.inputs
        return Function(list(inputs), sorted(ops, key=self._order.__getitem__), outputs)

    def _runs_in(self, op: Op, number: int) -> bool:
        own = self._stage_of[op]
        if own == number or op.type == "Const":
            return True
        is_outdated = any(own < at < number for state in op.reads for at in self._writes[state])
        return self._recomputes and op.on_shards and number % 2 == 1 and not is_outdated

"""Runs a program on a worker's replicas."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optree
import tensorflow as tf

from official.datasets.order import Plan
from official.distribute import exchange
from official.distribute.process_group import ProcessGroup
from official.engine.observers.observer import Observer
from official.engine.step import HOST
from official.engine.sums import fixed_point, tree
from official.engine.tracing import graphs
from official.internals import graph_hooks
from official.splitting.graph import new_node
from official.splitting.program import Message, Program, Stage

_MOST_VALUES_SIDE_BY_SIDE = 1 << 18  # Up to this, one longer message beats three short ones.

Tensors = dict[int, tf.Tensor]  # By their numbers in the program.


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How a batch is cut, and shared out.

    Attributes:
        bounds: Where each shard begins, and where the last ends.
        num_replicas: Of all workers.
        is_ordered: The shards are added in one order, which gives every layout the same bits.
        is_serial: A replica computes one shard at a time, which bounds its memory.
    """

    bounds: list[int]
    num_replicas: int
    is_ordered: bool = False
    is_serial: bool = False

    @property
    def plan(self) -> Plan:
        """Its rows stand for shards."""
        return Plan(len(self.bounds) - 1, 1, self.num_replicas)

    def shards_of(self, replica: int) -> range:
        """A replica that has none computes the first, since it needs the shapes of the messages."""
        return self.plan.local_rows(replica) or range(1)

    def rows_of(self, shard: int) -> slice:
        return slice(self.bounds[shard], self.bounds[shard + 1])


class DistributedRun:
    """A program as one graph for all of a worker's replicas.

    Args:
        program: Its functions must have been added to this process.
        sharding: That of the batch.
        process_group: The workers, and this one's replicas.
        fields: The program's first inputs.
        captured: For each local replica, the program's other inputs.
        name_of: Gives the name under which a local replica has a function of the program.
        observers: They are told of the graph, and of its last all-reduce.
    """

    def __init__(
        self,
        program: Program,
        sharding: Sharding,
        process_group: ProcessGroup,
        fields: Sequence[tf.TensorSpec],
        captured: Sequence[Sequence[tf.Tensor]],
        name_of: Callable[[int, str], str] = lambda _, name: name,
        observers: Sequence[Observer] = (),
    ) -> None:
        outputs: dict[int, _Held] = {}
        self._structure: Any = None

        def on_replica(local: int, local_batches: Sequence[Sequence[Sequence[tf.Tensor]]]) -> None:
            shards = [dict(zip(program.inputs, own, strict=False)) for own in local_batches[local]]
            whole = dict(zip(program.inputs[len(fields) :], captured[local], strict=True))
            own_name = functools.partial(name_of, local)
            run = _ReplicaRun(program, sharding, process_group.replica_ids[local], own_name)
            outputs[local] = run(whole, shards)
            for observer in observers if run.last_all_reduce else ():
                observer.on_all_reduce(*run.last_all_reduce)

        def step(local_batches: Any) -> list[tf.Tensor]:
            process_group.run(
                functools.partial(on_replica, local_batches=local_batches),
                range(len(process_group.devices)),
            )
            busy = [
                n
                for n, replica in enumerate(process_group.replica_ids)
                if sharding.plan.local_rows(replica)
            ]
            pieces = [list(shard.values()) for local in busy for shard in outputs[local].shards]
            nest: Any = list(outputs[0].whole.values()), pieces
            tensors, self._structure = optree.tree_flatten(nest)
            return graphs.placed(HOST, tensors)

        def specs_of(shard: int) -> list[tf.TensorSpec]:
            """With its size known, Grappler works out the shard's shapes ahead."""
            rows = sharding.rows_of(shard)
            return [
                tf.TensorSpec([rows.stop - rows.start, *spec.shape[1:]], spec.dtype)
                if number in program.in_rows
                else spec
                for number, spec in zip(program.inputs, fields, strict=False)
            ]

        specs = [
            list(map(specs_of, sharding.shards_of(each))) for each in process_group.replica_ids
        ]
        with tf.device(HOST):
            self._graph = graphs.trace(step, specs)
        self._sends_varying_shapes = process_group.num_replicas > 1 and any(
            message.length is None for stage in program.stages for message in stage.messages
        )
        for observer in observers:
            observer.on_graph(self._graph.graph)

    def __call__(self, local_batches: Any) -> tuple[list[tf.Tensor], list[list[tf.Tensor]]]:
        """Returns the outputs that are whole, and for each shard those that are in rows.

        Args:
            local_batches: For each local replica and each of its shards, the fields.
        """
        graph = self._graph.with_new_collectives() if self._sends_varying_shapes else self._graph
        with tf.device(HOST):
            return self._structure.unflatten(graph(local_batches))


class _Held(NamedTuple):
    whole: Tensors
    shards: list[Tensors]


class _ReplicaRun:
    """Adds a program's stages to the graph that is being traced, in a replica's context."""

    def __init__(
        self,
        program: Program,
        sharding: Sharding,
        replica: int,
        name_of: Callable[[str], str],
    ) -> None:
        self._program = program
        self._sharding = sharding
        self._replica = replica
        self._name_of = name_of
        self.last_all_reduce: Sequence[list[tf.Tensor]] = ()  # What was sent and received.
        self._effects: list[tf.Operation] = []  # The calls of the last stage that has state.

    def __call__(self, whole: Mapping[int, tf.Tensor], shards: Sequence[Tensors]) -> _Held:
        """Takes the inputs that are whole, and those of each of this replica's shards."""
        sharding = self._sharding
        held = _Held(dict(whole), [dict(shard) for shard in shards])
        for number, tensors in zip(sharding.shards_of(self._replica), held.shards, strict=True):
            rows = sharding.rows_of(number)
            place = [rows.start, rows.stop - rows.start, sharding.bounds[-1]]
            tensors[self._program.shard] = tf.constant(place, tf.int32)

        for stage in self._program.stages:
            if stage.on_shards:
                calls = self._run_on_shards(stage, held)
            else:
                # What a shard has computed from shapes alone, any other has too.
                calls = [self._call(stage, held.shards[0] | held.whole, held.whole, self._effects)]
            if stage.has_state:
                self._effects = calls

        outputs, in_rows = dict(enumerate(self._program.outputs)), self._program.in_rows
        known = held.shards[0] | held.whole
        return _Held(
            {place: known[n] for place, n in outputs.items() if n not in in_rows},
            [
                {place: own[n] for place, n in outputs.items() if n in in_rows}
                for own in held.shards
            ],
        )

    def _run_on_shards(self, stage: Stage, held: _Held) -> list[tf.Operation]:
        calls: list[tf.Operation] = []
        sums = [_Sum(message, self._sharding, self._replica) for message in stage.messages]
        for tensors in held.shards:
            waits_for = list(self._effects) if stage.has_state else []
            if self._sharding.is_serial:
                waits_for += [*calls[-1:], *(each.latest for each in sums if calls)]
            calls.append(self._call(stage, held.whole | tensors, tensors, waits_for))
            for each in sums:
                each.add(tensors.pop(each.message.part))
        totals = [each.all_reduce() for each in sums]
        held.whole.update(zip((message.total for message in stage.messages), totals, strict=True))
        if sums:
            self.last_all_reduce = [each.latest for each in sums], totals
        return calls

    def _call(
        self, stage: Stage, given: Tensors, results: Tensors, waits_for: Sequence[Any]
    ) -> tf.Operation:
        op_type = "StatefulPartitionedCall" if stage.has_state else "PartitionedCall"
        inputs = [given[number] for number in stage.inputs]
        dtypes = list(map(tf.as_dtype, stage.dtypes))
        node = new_node(
            op_type,
            f={"func": {"name": self._name_of(stage.function)}},
            Tin={"list": {"type": [tensor.dtype.as_datatype_enum for tensor in inputs]}},
            Tout={"list": {"type": [dtype.as_datatype_enum for dtype in dtypes]}},
            config_proto={"s": _grappler_options()},
            _read_only_resource_inputs={"list": {"i": stage.read_only}},
            **({"_XlaMustCompile": {"b": True}} if stage.is_compiled else {}),
        )
        with tf.control_dependencies(waits_for):
            call = graph_hooks.create_op(node, inputs, dtypes)
        results.update(zip(stage.outputs, call.outputs, strict=True))
        return call


@functools.cache
def _grappler_options() -> bytes:
    return bytes(graphs.quick_optimization().config_proto_serialized)


class _Sum:
    """Adds up a message, as a replica's shards give their parts one after the other."""

    def __init__(self, message: Message, sharding: Sharding, replica: int) -> None:
        self.message = message
        self._sharding = sharding
        self._replica = replica
        self._stack: list[tf.Tensor] = []
        nodes = tree.subtrees(sharding.plan, replica)
        self._is_idle = not nodes
        ordered = [slot for base, node in enumerate(nodes) for slot in tree.slots(node, base)]
        self._slots = iter(ordered if sharding.is_ordered else ())

    @property
    def latest(self) -> tf.Tensor:
        return self._stack[-1]

    def add(self, part: tf.Tensor) -> None:
        part.set_shape([self.message.length])
        slot = next(self._slots, 0)  # As `tree.slots` describes it.
        while len(self._stack) > slot:
            part = self._stack.pop() + part
        self._stack.append(tf.zeros_like(part) if self._is_idle else part)

    def all_reduce(self) -> tf.Tensor:
        plan = self._sharding.plan
        if not self._sharding.is_ordered:
            return fixed_point.all_reduce(self.latest, plan.num_replicas)
        total = self._all_reduce_in_order(plan)
        # -0 + 0 is 0, which has other bits than -0. Only some layouts add such a zero.
        return tf.where(total == 0, tf.zeros([], total.dtype), total)

    def _all_reduce_in_order(self, plan: Plan) -> tf.Tensor:
        subtrees = [tree.subtrees(plan, replica) for replica in range(plan.num_replicas)]
        count = sum(map(len, subtrees))
        if count <= 2:  # Any order will do, because a + b is b + a.
            return fixed_point.all_reduce(self.latest, plan.num_replicas)

        def add_up(sums: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
            pairs = zip(subtrees, sums, strict=True)
            by_node = {n: s for nodes, own in pairs for n, s in zip(nodes, own, strict=False)}
            return tree.total(range(plan.batch_size), by_node)

        most = max(map(len, subtrees))
        own = tf.pad(tf.stack(self._stack), [[0, most - len(self._stack)], [0, 0]])
        length = self.message.length
        if length and own.dtype == tf.float32 and count * length > _MOST_VALUES_SIDE_BY_SIDE:
            return exchange.all_reduce_with(lambda sums: add_up(_unstack(sums)), [own])[0]
        # Each replica fills its own stretch of zeros, so the all-reduce adds nothing that rounds.
        before, after = self._replica, plan.num_replicas - self._replica - 1
        side_by_side = tf.pad(own[None], [[before, after], [0, 0], [0, 0]])
        sums = fixed_point.all_reduce(side_by_side, plan.num_replicas)
        return add_up(_unstack(tf.ensure_shape(sums, side_by_side.shape)))


def _unstack(sums: tf.Tensor) -> list[list[tf.Tensor]]:
    """From [replicas, subtrees, values]."""
    return [tf.unstack(of_replica) for of_replica in tf.unstack(sums)]

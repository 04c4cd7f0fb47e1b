"""One training step: total the normalizers, add up micro-batches, all-reduce, judge, and update.

The step is one graph, so the devices never wait for Python within it. The decision whether to
update follows from global sums, and is therefore the same on every worker.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.process_group import ProcessGroup
from official.engine import metrics
from official.engine.metrics import Sums
from official.engine.observers.observer import Observer
from official.engine.optimizer import Optimizer
from official.engine.sums import accumulation, fixed_point
from official.engine.sums.accumulation import MicroBatches, PartialSums, Scaling
from official.engine.sums.fixed_point import Tensors
from official.engine.sums.gradient_sums import AnyOrder, FixedOrder
from official.engine.sums.moving_averages import MovingAverages
from official.engine.tracing import graphs, keras_layers, memory, reductions
from official.errors import UserError
from official.layers import context
from official.training.task import Task

HOST = "CPU:0"
_PASS = "model_pass"  # In the names of the model's ops, and of their gradients.
_MANY_GROUPS = 4
_FEW_VARIABLES = 100  # Such a graph is quick to optimize, and a call would slow its short step.


class Controls(NamedTuple):
    """What a step takes besides its examples: numbers from the loop, and tensors in the graph."""

    batch_size: Any  # The examples in the global batch, which is short at the end of an epoch.
    learning_rate: Any
    loss_scale: Any  # What the loss is multiplied by, so that fp16 gradients do not vanish.
    # These two are summed over the replicas, so that all learn what one worker has to say.
    stop_requested: Any = False
    input_failed: Any = False


class GlobalSums(NamedTuple):
    """One replica's copy of the sums over the global batch, with the controls on its device."""

    gradients: Tensors  # Fused into buffers, and still times the loss scale.
    packed_sums: tf.Tensor
    moving_averages: tf.Tensor
    signals: tf.Tensor  # int64 [2]: how many replicas have `stop_requested`, and `input_failed`.
    controls: Controls


class StepStatus(NamedTuple):
    """Booleans that are the same on every worker: tensors in the graph, and NumPy's after it."""

    stop_requested: Any  # By any worker.
    input_failed: Any  # On any worker.
    gradient_is_finite: Any
    applies: Any  # Whether the weights are updated.


class StepResult(NamedTuple):
    sums: Sums[Any]  # Over the global batch.
    status: StepStatus
    gradient: list[Any]  # Of each trainable variable, if an observer needs it. Else it is empty.


class Step:
    """The training step of a task, on this worker's replicas.

    Args:
        task: Gives the model and its loss.
        optimizer: Applies the global gradient.
        process_group: The replicas.
        plan: How a global batch is cut into micro-batches and local batches.
        spec: The type and shape of each field of a local batch.
        parallel_micro_batches: How many micro-batches a replica may run at once.
        observers: They are shown the all-reduce while it is traced.
    """

    def __init__(
        self,
        task: Task[Any],
        optimizer: Optimizer,
        process_group: ProcessGroup,
        plan: Plan,
        spec: Mapping[str, tf.TensorSpec],
        parallel_micro_batches: int = 1,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._task = task
        self._settings = task.settings
        self._optimizer = optimizer
        self._process_group = process_group
        self._plan = plan
        self._observers = observers
        self._variables = [variable.value for variable in task.model.trainable_variables]
        self._order = _choose_order(task, plan, parallel_micro_batches)
        self._packer = fixed_point.SumPacker()
        self._moving_averages = MovingAverages()
        epoch_size = len(task.data.train or ()) or plan.batch_size
        self._largest_micro_batch = min(plan.micro_batch_size, plan.batch_size, epoch_size)
        _check_mirrored(task, process_group)

        # `run` takes a local batch for each local replica, and the controls as one vector.
        control_spec = tf.TensorSpec([len(Controls._fields)], tf.float32)
        self.input_specs = ([spec] * len(process_group.devices), control_spec)

        # Each of these is traced once, and takes the index of a local replica first.
        copies = len(process_group.devices)
        is_small = copies == 1 or copies * len(self._variables) < _FEW_VARIABLES
        # Grappler fuses other ops in a function that stands apart, which changes the rounding.
        inline = is_small or task.settings.deterministic
        # After a single pass, a GPU sends its first gradients while it computes the rest.
        overlaps = process_group.device_type == "GPU" and plan.takes_one_pass
        self._add_up_micro_batches = graphs.TracedOnce(
            self._add_up, process_group.strategy, inline or overlaps
        )
        self._update_replica = graphs.TracedOnce(self._update, process_group.strategy, inline)

    def run(self, local_batches: Sequence[Batch], control_vector: tf.Tensor) -> StepResult:
        """Takes a step, in a graph. A local batch is a replica's rows of the global batch."""
        devices = self._process_group.devices

        # Sum over the global batch. Every replica ends with its own copy of the same totals.
        inputs = [
            (
                replica,
                graphs.placed(device, local_batches[replica]),
                graphs.placed(device, control_vector),
            )
            for replica, device in enumerate(devices)
        ]
        totals_by_replica = self._process_group.run(self._sum_on_replica, inputs)
        totals = totals_by_replica[0]

        # If a peer is lost, no replica may update unless all sums have reached all of them.
        others = totals_by_replica[1:] if self._process_group.size > 1 else ()
        with tf.control_dependencies(tf.nest.flatten(others)):
            sums, status = self._check_sums(totals, control_vector)

        # TensorFlow keeps int32 on the host, so a GPU's `cond` needs no copy of this.
        applies = tf.cast(status.applies, tf.int32)
        for replica, device in enumerate(devices):
            with tf.device(device):
                own_totals = totals_by_replica[replica]
                self._update_replica(replica, graphs.placed(device, applies), own_totals)

        needs_gradient = any(observer.needs_gradient for observer in self._observers)
        return StepResult(sums, status, self._gradient(totals) if needs_gradient else [])

    def _sum_on_replica(self, inputs: tuple[int, Batch, tf.Tensor]) -> GlobalSums:
        replica, local_batch, control_vector = inputs
        controls = Controls(*tf.unstack(control_vector))

        # Count over the global batch.
        normalizers = self._total_normalizers(local_batch)
        scaling = Scaling(
            normalizers, controls.batch_size, controls.loss_scale, is_real=tf.ones([])
        )

        # Add up this replica's micro-batches.
        if self._settings.couples_whole_batch:
            run = functools.partial(self._micro_batch, self._plan.micro_batch_size)
            local = accumulation.in_one_pass(run, local_batch, scaling)
        else:
            place = self._order.place_of(self._process_group.replica_ids[replica])
            local = self._add_up_micro_batches(replica, local_batch, scaling, place)

        # Add up the replicas.
        return self._all_reduce(local, controls)

    def _total_normalizers(self, local_batch: Batch) -> dict[str, tf.Tensor]:
        parts = self._task.normalizers(local_batch)
        if any(not part.shape.rank for part in parts.values()):
            raise UserError("`normalizers` must give values for each example, not their sum.")
        return fixed_point.total_over_replicas(parts, self._process_group.num_replicas)

    def _add_up(self, local_batch: Batch, scaling: Scaling, place: Any) -> PartialSums:
        use_xla = self._settings.enable_xla and not self._task.compiles_itself
        size = self._plan.micro_batch_size
        group_size = self._settings.group_size or size
        if self._process_group.device_type == "CPU" and size > _MANY_GROUPS * group_size:
            # Tracing many groups of batch norm is slow. If even one is too large, say so first.
            one_group = functools.partial(self._micro_batch, group_size)
            tf.function(one_group, autograph=False).get_concrete_function(local_batch, scaling)
        micro_batches = MicroBatches(
            functools.partial(self._micro_batch, size), local_batch, scaling, size, use_xla
        )
        return self._order.add_up(micro_batches, place)

    def _micro_batch(self, max_examples: int, batch: Batch, scaling: Scaling) -> PartialSums:
        """Runs the forward and the backward pass."""
        layer_context = self._layer_context(batch, scaling.is_real, max_examples)
        with context.using(layer_context), tf.GradientTape() as tape, tf.name_scope(_PASS):
            outputs = keras_layers.forward(self._task, batch, True, scaling.batch_size)
            metrics.refuse_means(batch, outputs)
            sums = metrics.sums_of(self._task, batch, outputs)
            loss = 0.0
            for term, total in sums.losses.items():
                normalizer = scaling.normalizers.get(term, scaling.batch_size)
                weight = metrics.loss_weight(self._task, term)
                loss += weight * tf.math.divide_no_nan(total, normalizer)
            scaled_loss = (scaling.is_real * scaling.loss_scale) * loss
        with reductions.lean_gradients():
            gradients = tape.gradient(scaled_loss, self._variables)
        if self._process_group.device_type == "CPU":
            memory.check_fits(scaled_loss, self._largest_micro_batch)
        gradients = [_dense(g, v) for g, v in zip(gradients, self._variables, strict=True)]

        # Bring the results into a form that can be added up.
        return PartialSums(
            self._order.as_terms(gradients),
            self._packer.pack(sums),
            self._moving_averages.pack(layer_context),
        )

    def _layer_context(
        self, batch: Batch, weight: tf.Tensor | float, max_examples: int
    ) -> context.Context:
        return context.Context(
            keys=batch["key"],
            group_size=self._settings.group_size,
            max_examples=max_examples,
            sync=self._settings.couples_whole_batch,
            weight=weight,
        )

    def _all_reduce(self, local: PartialSums, controls: Controls) -> GlobalSums:
        # Collectives run in the order in which they are made. The gradients come first, since the
        # executor may put off the sums below until the backward pass is over.
        messages = self._order.as_messages(local.gradients)
        gradients = self._order.all_reduce(messages)
        for observer in self._observers:
            observer.on_all_reduce(messages, gradients)

        signals = tf.cast(tf.stack([controls.stop_requested, controls.input_failed]), tf.int64)
        signals, packed_sums, moving_averages = fixed_point.all_reduce_together(
            [signals, local.packed_sums, local.moving_averages], self._process_group.num_replicas
        )
        return GlobalSums(gradients, packed_sums, moving_averages, signals, controls)

    def _check_sums(
        self, totals: GlobalSums, control_vector: tf.Tensor
    ) -> tuple[Sums[tf.Tensor], StepStatus]:
        """Reads the first replica's totals on the host, and decides for all local replicas."""
        with tf.device(self._process_group.devices[0]), tf.control_dependencies(totals.gradients):
            sum_is_finite = tf.cast([is_finite(totals.gradients)], tf.int64)
            flags = tf.concat([totals.signals, sum_is_finite], axis=0)
            # Joined, they take one copy to the host.
            message = tf.concat([flags, totals.packed_sums], axis=0)
        with tf.device(HOST):
            flags, packed_sums = tf.split(message, [flags.shape[0], -1])
            stop_requested, input_failed, gradient_is_finite = tf.unstack(flags > 0)
            sums = self._packer.unpack(packed_sums)
            batch_size = Controls(*tf.unstack(control_vector)).batch_size
            is_whole = sums.examples == tf.cast(batch_size, tf.int64)
            losses_are_finite = tf.reduce_all(tf.math.is_finite(list(sums.losses.values())))
            applies = gradient_is_finite & is_whole & losses_are_finite & ~input_failed
        return sums, StepStatus(stop_requested, input_failed, gradient_is_finite, applies)

    def _update(self, applies: tf.Tensor, totals: GlobalSums) -> None:
        """Applies the global gradient to one replica, and moves its moving averages."""

        def apply() -> None:
            # This traces the first replica's update. `TracedOnce` puts in each other's variables.
            with self._optimizer.on_first_replica():
                step = self._optimizer.steps_taken + 1
                self._moving_averages.update(totals.moving_averages, step)
                self._optimizer.set_rate(totals.controls.learning_rate)
                self._optimizer.apply(self._gradient(totals))

        tf.cond(applies > 0, apply, lambda: None)

    def _gradient(self, totals: GlobalSums) -> Tensors:
        """The global gradient of each trainable variable, before weight decay and clipping."""
        buffers, loss_scale = totals.gradients, totals.controls.loss_scale
        if self._settings.deterministic:
            # -0 + 0 is 0, which has other bits than -0. A layout with an idle replica adds such a
            # zero, so all layouts must. It is computed, since TensorFlow would drop a constant.
            zero = loss_scale - loss_scale
            buffers = [buffer + zero for buffer in buffers]
        if self._settings.dtype == "fp16":
            buffers = [buffer * (1 / loss_scale) for buffer in buffers]
        return self._order.buffers.split(buffers)


def is_finite(gradients: Tensors) -> tf.Tensor:
    return tf.math.is_finite(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients]))


def has_changed_nothing(error: tf.errors.OpError) -> bool:
    """Whether a step failed in a pass or in a collective, for which every update waits."""
    return bool(re.search(rf"\{{\{{node [^}}]*\b({_PASS}/|Collective|Horovod)", error.message))


def _choose_order(task: Task[Any], plan: Plan, at_once: int) -> AnyOrder | FixedOrder:
    shapes = [variable.value.shape for variable in task.model.trainable_variables]
    if task.settings.deterministic:
        return FixedOrder(shapes, plan, at_once)
    sent_dtype = tf.float16 if task.settings.fp16_compression else tf.float32
    return AnyOrder(shapes, plan, at_once, sent_dtype)


def _check_mirrored(task: Task[Any], process_group: ProcessGroup) -> None:
    """A variable that local replicas shared would get the update once from each."""
    for variable in task.model.trainable_variables:
        if len(process_group.strategy.experimental_local_results(variable.value)) < len(
            process_group.devices
        ):
            raise UserError(
                f"The replicas have no copies of {variable.path}, which was made too early.",
                advice="Make the model in `build_model`.",
            )


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable) -> tf.Tensor:
    """An embedding's gradient is sparse, and a variable that the loss does not use has none."""
    if gradient is None:
        return tf.zeros(variable.shape)
    dense = tf.convert_to_tensor(gradient)
    return dense if dense.shape.is_fully_defined() else tf.ensure_shape(dense, variable.shape)

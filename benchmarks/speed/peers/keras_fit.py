"""Keras's `fit`: Keras 3 in one process, and tf_keras in several, where Keras 3's fails."""

import os
import sys
from typing import Any

from official.distribute import launcher
from official.distribute.cluster import LAUNCHER_VARIABLE, bypass_proxies
from official.distribute.layout import Layout
from official.distribute.resolvers import find_cluster

from .. import two_layers
from ..cases import FOREVER, Case
from ..stopwatch import Stopwatch


def mnist(keras: Any) -> Any:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([28, 28, 1]),
            layers.Conv2D(32, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(1024, activation="relu"),
            layers.Dropout(0.4),
            layers.Dense(10),
        ]
    )


def resnet20(keras: Any, synchronized: bool) -> Any:
    import tensorflow as tf

    layers = keras.layers

    def conv_norm(x: Any, width: int, stride: int = 1) -> Any:
        decay = keras.regularizers.L2(5e-5)
        x = layers.Conv2D(width, 3, stride, "same", use_bias=False, kernel_regularizer=decay)(x)
        return layers.BatchNormalization(momentum=0.9, synchronized=synchronized)(x)

    def widen(x: Any) -> Any:
        return tf.pad(x, [[0, 0], [0, 0], [0, 0], [x.shape[-1] // 2] * 2])

    images = keras.Input([32, 32, 3])
    x = layers.ReLU()(conv_norm(images, 16))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // x.shape[-1]
        y = conv_norm(layers.ReLU()(conv_norm(x, width, stride)), width)
        if stride == 2:
            x = layers.Lambda(widen)(layers.MaxPooling2D(1, 2)(x))
        x = layers.ReLU()(x + y)
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def make_strategy(case: Case) -> Any:
    import tensorflow as tf

    cluster = find_cluster() if case.processes > 1 else None
    if cluster and case.on_gpu:
        gpu = tf.config.list_physical_devices("GPU")[cluster.local_index]
        tf.config.set_visible_devices(gpu, "GPU")
    if case.strategy == "multi_worker_mirrored":
        from tensorflow.python.distribute import collective_all_reduce_strategy
        from tensorflow.python.eager import context

        # Its health checks would take a worker that is frozen between its turns for dead.
        collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
        context.context().configure_coordination_service(service_type="")
        assert cluster
        bypass_proxies("no_grpc_proxy", cluster.hosts)  # Our launcher sets a proxy.
        return tf.distribute.MultiWorkerMirroredStrategy()
    if case.strategy != "mirrored":
        return tf.distribute.get_strategy()
    if not case.on_gpu:
        replicas = [tf.config.LogicalDeviceConfiguration()] * case.replicas
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], replicas
        )
    kind = "GPU" if case.on_gpu else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:{i}" for i in range(case.replicas)])


def model_and_optimizer(case: Case, keras: Any) -> tuple[Any, Any]:
    if case.workload.startswith("resnet20"):
        model = resnet20(keras, synchronized=case.workload.endswith("sync"))
        return model, keras.optimizers.SGD(1e-4, momentum=0.9)
    build = mnist if case.workload == "mnist" else two_layers.build
    return build(keras), keras.optimizers.Adam(1e-4)


def compile_model(model: Any, optimizer: Any, keras: Any) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"])


def endless_batches(model: Any, batch_size: int) -> Any:
    import tensorflow as tf

    # As many examples as ours has, so that neither learns them by heart while it is timed.
    images = tf.random.uniform([12_800, *model.input_shape[1:]])
    examples = tf.data.Dataset.from_tensor_slices((images, tf.range(len(images)) % 10))
    return examples.batch(batch_size, drop_remainder=True).cache().repeat().prefetch(2)


def ticking(case: Case, keras: Any, is_chief: bool) -> Any:
    stopwatch = Stopwatch(is_chief)

    class Tick(keras.callbacks.Callback):
        async_safe = True  # Like the progress bar, it only looks on.

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            stopwatch.tick(case.batch_size)

    return Tick()


def train(case: Case) -> None:
    import tensorflow as tf

    keras, strategy, batch_size = tf.keras, make_strategy(case), case.batch_size
    is_chief, callbacks = True, []
    with strategy.scope():
        model, optimizer = model_and_optimizer(case, keras)
        if case.strategy == "horovod":
            import horovod.tensorflow.keras as hvd

            hvd.init()
            optimizer = hvd.DistributedOptimizer(optimizer)
            callbacks.append(hvd.callbacks.BroadcastGlobalVariablesCallback(0))
            is_chief, batch_size = hvd.rank() == 0, batch_size // hvd.size()
        elif case.strategy == "multi_worker_mirrored":
            is_chief = strategy.cluster_resolver.task_id == 0
        compile_model(model, optimizer, keras)
    callbacks.append(ticking(case, keras, is_chief))
    batches = endless_batches(model, batch_size)
    model.fit(batches, steps_per_epoch=10**9, callbacks=callbacks, verbose=0)


if __name__ == "__main__":
    this = Case.of_this_process()
    if this.processes > 1 and LAUNCHER_VARIABLE not in os.environ:
        layout = Layout(this.strategy, None, workers_to_start=this.processes)
        launcher.launch([sys.executable, *sys.orig_argv[1:]], layout, timeout=FOREVER)
    else:
        if this.processes > 1 and not this.variant.endswith("pinned"):  # Undoes our launcher's.
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        train(this)

"""The ResNet-50 trainer of tf-models-official. It may run in another Python, which has that."""

from typing import Any

import tensorflow as tf
from official.core import base_trainer, exp_factory
from official.vision import registry_imports  # noqa: F401
from official.vision.tasks.image_classification import ImageClassificationTask

from ..cases import Case
from ..stopwatch import Stopwatch


class SyntheticTask(ImageClassificationTask):
    def build_inputs(self, params: Any, input_context: Any = None) -> tf.data.Dataset:
        size = params.global_batch_size
        batch = tf.random.uniform([size, 224, 224, 3]), tf.range(size)
        return tf.data.Dataset.from_tensors(batch).repeat().prefetch(2)


def train(case: Case) -> None:
    config = exp_factory.get_exp_config("resnet_imagenet")
    config.task.train_data.global_batch_size = case.batch_size
    config.task.model.norm_activation.use_sync_bn = False
    config.runtime.enable_xla = case.on_gpu
    task = SyntheticTask(config.task)
    optimizer = task.create_optimizer(config.trainer.optimizer_config)
    trainer = base_trainer.Trainer(config, task, task.build_model(), optimizer, evaluate=False)
    stopwatch = Stopwatch(is_chief=True)
    steps = 10 if case.on_gpu else 1  # It runs several steps a call.
    while True:
        float(trainer.train(tf.constant(steps))["training_loss"])
        stopwatch.tick(steps * case.batch_size)


if __name__ == "__main__":
    train(Case.of_this_process())

"""Programs as in `programs`, with a `train_step` of their own."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

from tests.fitting.programs import BATCH, dataset, noise, program


def network(inputs, outputs, *more):
    hidden = [layers.Dense(4, "tanh", use_bias=False), *more]
    return keras.Sequential([keras.Input([inputs]), *hidden, layers.Dense(outputs)])


def descend(optimizer, tape, loss, weights):
    optimizer.apply(tape.gradient(loss, weights), weights)


class WithStep(keras.Model):
    """Its step is `step(self, data)`. It has the parts that are named."""

    def __init__(self, step, optimizer=None, **parts):
        super().__init__()
        self._step = step
        self.seeds = keras.random.SeedGenerator(7)
        for name, part in parts.items():
            setattr(self, name, part)
        self.compile(optimizer or optimizers.Adam(0.02))

    def train_step(self, data):
        return self._step(self, data)


@program
def vae(rng):
    def step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            code = mean + ops.exp(log_variance / 2) * keras.random.normal(
                ops.shape(mean), seed=self.seeds
            )
            error = ops.mean(ops.sum(ops.square(self.decoder(code) - x), axis=1))
            divergence = ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance - 1)
            loss = error + divergence
        descend(self.optimizer, tape, loss, self.trainable_weights)
        self.error.update_state(error)
        self.divergence.update_state(divergence)
        return {"error": self.error.result(), "divergence": self.divergence.result()}

    trackers = {name: keras.metrics.Mean(name=name) for name in ("error", "divergence")}
    model = WithStep(step, encoder=network(3, 4), decoder=network(2, 3), **trackers)
    return model, {"x": noise(rng, 3), "batch_size": BATCH}


def gan_step(self, data):
    real, _, _ = keras.utils.unpack_x_y_sample_weight(data)
    count = ops.shape(real)[0]
    cross_entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def generate():
        return self.generator(keras.random.normal([count, 4], seed=self.seeds), training=True)

    both = ops.concatenate([generate(), real])
    labels = ops.concatenate([ops.ones([count, 1]), ops.zeros([count, 1])])
    labels += 0.05 * keras.random.uniform(ops.shape(labels), seed=self.seeds)
    with tf.GradientTape() as tape:
        critic_loss = cross_entropy(labels, self.critic(both, training=True))
    descend(self.critic_optimizer, tape, critic_loss, self.critic.trainable_weights)
    with tf.GradientTape() as tape:
        loss = cross_entropy(ops.zeros([count, 1]), self.critic(generate(), training=True))
    descend(self.optimizer, tape, loss, self.generator.trainable_weights)
    return {"critic_loss": critic_loss, "generator_loss": loss}


def make_gan(side=4):
    grow = [layers.Dense(side * side // 2, use_bias=False), layers.BatchNormalization()]
    grow += [layers.Reshape([side // 2, side // 2, 2]), layers.Conv2DTranspose(1, 3, 2, "same")]
    shrink = [layers.Conv2D(2, 3, 2, "same"), layers.LeakyReLU(), layers.Dropout(0.2)]
    return WithStep(
        gan_step,
        generator=keras.Sequential([keras.Input([4]), *grow]),
        critic=keras.Sequential(
            [keras.Input([side, side, 1]), *shrink, layers.Flatten(), layers.Dense(1)]
        ),
        critic_optimizer=optimizers.RMSprop(0.01),
    )


@program
def gan(rng):
    return make_gan(), {"x": noise(rng, 4, 4, 1), "batch_size": BATCH}


@program
def gradient_penalty_with_tf_random(rng):
    def step(self, real):
        with tf.GradientTape() as tape:
            mixed = real * tf.random.uniform([tf.shape(real)[0], 1])
            with tf.GradientTape() as inner:
                inner.watch(mixed)
                scores = tf.tanh(self.critic(mixed, training=True))
            penalty = tf.reduce_mean((tf.norm(inner.gradient(scores, mixed), axis=1) - 1) ** 2)
            loss = penalty - tf.reduce_mean(self.critic(real, training=True) ** 2)
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"penalty": penalty}

    critic = network(3, 1, layers.BatchNormalization())
    model = WithStep(step, optimizers.SGD(0.02), critic=critic)
    return model, {"x": noise(rng, 3), "batch_size": BATCH}


@program
def distillation(rng):
    def step(self, data):
        x, y = data
        soft = ops.softmax(self.teacher(x, training=False) / 2)
        with tf.GradientTape() as tape:
            logits = self.student(x, training=True)
            hard = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
            loss = ops.mean(hard + keras.losses.kl_divergence(soft, ops.softmax(logits / 2)))
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"loss": loss}

    teacher = network(3, 3, layers.BatchNormalization())
    teacher.trainable = False
    model = WithStep(step, teacher=teacher, student=network(3, 3))
    return model, {"x": dataset(noise(rng, 3), rng.integers(3, size=21))}


@program
def contrastive_with_a_queue(rng):
    queue = tf.Variable(rng.normal(size=[12, 2]), dtype=tf.float32, trainable=False)

    def step(self, views):
        with tf.GradientTape() as tape:
            first, second = (ops.normalize(self.encoder(views[side])) for side in ("left", "right"))
            logits = first @ ops.transpose(ops.concatenate([second, queue]))
            labels = ops.arange(ops.shape(first)[0])
            loss = ops.mean(ops.sparse_categorical_crossentropy(labels, logits, from_logits=True))
        descend(self.optimizer, tape, loss, self.trainable_weights)
        queue.assign(tf.concat([second, queue[: -tf.shape(second)[0]]], 0))
        return {"loss": loss, "queue": tf.reduce_sum(queue)}

    x = {"left": noise(rng, 3), "right": noise(rng, 3)}
    return WithStep(step, encoder=network(3, 2)), {"x": x, "batch_size": BATCH}


@program
def diffusion_with_an_averaged_copy(rng):
    def step(self, x):
        added = keras.random.normal(ops.shape(x), seed=self.seeds)
        angles = keras.random.uniform([ops.shape(x)[0], 1], 0, np.pi / 2, seed=self.seeds)
        noisy = ops.concatenate([ops.cos(angles) * x + ops.sin(angles) * added, angles], axis=1)
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.square(self.network(noisy, training=True) - added))
        descend(self.optimizer, tape, loss, self.network.trainable_weights)
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        return {"loss": loss}

    parts = {name: network(4, 3, layers.BatchNormalization()) for name in ("network", "average")}
    return WithStep(step, **parts), {"x": noise(rng, 3), "batch_size": BATCH}


@program
def two_gradient_passes(rng):
    def step(self, data):
        def gradients():
            with tf.GradientTape() as tape:
                loss = ops.mean(ops.square(self.network(data[0], training=True) - data[1]))
            return loss, tape.gradient(loss, self.trainable_weights)

        loss, uphill = gradients()
        moves = [0.1 * gradient / tf.linalg.global_norm(uphill) for gradient in uphill]
        for weight, move in zip(self.trainable_weights, moves, strict=True):
            weight.assign_add(move)
        _, at_the_top = gradients()
        for weight, move in zip(self.trainable_weights, moves, strict=True):
            weight.assign_sub(move)
        self.optimizer.apply(at_the_top, self.trainable_weights)
        return {"loss": loss}

    model = WithStep(step, network=network(3, 1, layers.Dropout(0.2)))
    return model, {"x": noise(rng, 3), "y": noise(rng, 1), "batch_size": BATCH}


class Decorated(keras.Sequential):
    @tf.function
    def train_step(self, data):
        x, y = data
        if tf.reduce_mean(y) > 0:  # This needs AutoGraph.
            x = -x
        return super().train_step((x, y))


@program
def a_step_in_a_tf_function(rng):
    model = Decorated([keras.Input([3]), layers.Dense(1)])
    model.compile(optimizers.SGD(0.1, momentum=0.5), "mse")
    return model, {"x": noise(rng, 3), "y": noise(rng, 1), "batch_size": BATCH}


class Mixup(layers.Layer):
    def call(self, rows):
        partners = tf.random.shuffle(tf.range(tf.shape(rows)[0]))
        return 0.7 * rows + 0.3 * tf.gather(rows, partners)


@program
def mixup_by_tf_random(rng):
    def step(self, data):
        with tf.GradientTape() as tape:
            mixed = self.mixup(ops.concatenate([self.encoder(data[0]), data[1]], axis=1))
            loss = ops.mean(ops.square(self.head(mixed[:, :2]) - mixed[:, 2:]))
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"loss": loss}

    model = WithStep(step, encoder=network(3, 2), mixup=Mixup(), head=network(2, 1))
    return model, {"x": noise(rng, 3), "y": noise(rng, 1), "batch_size": BATCH}

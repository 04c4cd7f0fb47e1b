"""Keras programs of many kinds. Each returns a compiled model and the arguments of `fit`.

None shuffles, and most have a short last batch. Keras's own `fit` is the reference.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

EXAMPLES, BATCH = 21, 8
ALL = {}


def program(function):
    def seeded():
        keras.utils.set_random_seed(1)
        model, arguments = function(np.random.default_rng(0))
        return model, {"epochs": 2, "shuffle": False, "verbose": 0} | arguments

    ALL[function.__name__] = seeded
    return seeded


def noise(rng, *shape):
    return rng.normal(size=[EXAMPLES, *shape]).astype(np.float32)


def dataset(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH)


def dice(masks, probabilities):
    masks, probabilities = ops.ravel(masks), ops.ravel(probabilities)
    return 2 * ops.sum(masks * probabilities) / (ops.sum(masks) + ops.sum(probabilities))


@program
def class_weights_and_a_schedule(rng):
    hidden = layers.Dense(6, "tanh", kernel_regularizer="l2")
    model = keras.Sequential([hidden, layers.Dense(3, "softmax")])  # It is not built yet.
    rate = optimizers.schedules.CosineDecay(0.05, decay_steps=5)
    metrics = ["accuracy", keras.metrics.F1Score(), keras.metrics.TopKCategoricalAccuracy(2)]
    model.compile(optimizers.Adam(rate), "categorical_crossentropy", metrics=metrics)
    x, y = rng.normal(size=[EXAMPLES, 4]), np.eye(3)[rng.integers(3, size=EXAMPLES)]
    weights = {0: 3.0, 2: 0.5}
    return model, {
        "x": x,
        "y": y,
        "batch_size": 6,
        "class_weight": weights,
        "validation_split": 0.2,
    }


@program
def batch_norm_and_constraints(rng):
    small = keras.constraints.MaxNorm(0.5)
    convolution = layers.Conv2D(4, 3, use_bias=False, kernel_constraint=small)
    hidden = [convolution, layers.BatchNormalization(momentum=0.8), layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input([5, 5, 2]), *hidden, layers.Dense(3)])
    optimizer = optimizers.SGD(0.05, momentum=0.9, nesterov=True, weight_decay=0.1)
    optimizer.exclude_from_weight_decay([model.layers[-1].kernel], ["bias"])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    data = dataset(noise(rng, 5, 5, 2), rng.integers(3, size=EXAMPLES))
    return model, {"x": data, "validation_data": data}


@program
def several_outputs_and_sample_weights(rng):
    inputs = {"left": keras.Input([3], name="left"), "right": keras.Input([2], name="right")}
    hidden = layers.Dense(5, "tanh")(layers.Concatenate()(list(inputs.values())))
    outputs = {"size": layers.Dense(1)(hidden), "kind": layers.Dense(1, "sigmoid")(hidden)}
    model = keras.Model(inputs, outputs)
    model.compile(
        optimizers.RMSprop(0.02, clipnorm=0.3),
        {"size": keras.losses.Huber(reduction="sum"), "kind": "binary_crossentropy"},
        loss_weights={"size": 0.3, "kind": 2.0},
        metrics={"size": [keras.metrics.R2Score()], "kind": [keras.metrics.AUC(name="auc")]},
        weighted_metrics={"size": ["mae"]},
    )
    x = {"right": noise(rng, 2), "left": noise(rng, 3)}
    y = {"size": noise(rng, 1), "kind": np.float32(noise(rng, 1) > 0)}
    weights = rng.random(EXAMPLES)
    return model, {
        "x": x,
        "y": y,
        "sample_weight": weights,
        "batch_size": BATCH,
        "validation_data": (x, y),
    }


class Autoencoder(keras.Model):
    """Keras cannot save it, since it takes layers and has no `get_config`."""

    def __init__(self, encoder, decoder, scales):
        super().__init__()
        self.parts = {"encoder": encoder, "decoder": decoder}
        self.scales = scales
        self.spread = keras.metrics.Mean(name="spread")
        self.calls = self.add_weight((), "zeros", "int32", trainable=False)
        self.unused = self.add_weight([2], "ones")

    def call(self, x, training=False):
        code = self.parts["encoder"](x * self.scales)
        self.add_loss(0.1 * ops.mean(ops.square(code)))
        self.add_loss(0.01 * ops.sum(ops.abs(code)))
        self.spread.update_state(ops.abs(code))
        if training:
            self.calls.assign_add(1)
        return self.parts["decoder"](code)


@program
def subclassed_with_losses_of_its_own(rng):
    encoder = layers.Dense(2, "tanh", activity_regularizer=keras.regularizers.L1L2(0.02, 0.03))
    model = Autoencoder(encoder, layers.Dense(4), scales=np.float32([1, 2, 3, 4]))
    model.compile(optimizers.AdamW(0.03, weight_decay=0.5), "mse")
    x = noise(rng, 4)
    return model, {
        "x": x,
        "y": x,
        "batch_size": BATCH,
        "validation_data": (x, x),
        "validation_batch_size": 5,
    }


class Sentences(keras.utils.PyDataset):
    """Each batch is padded to a length of its own."""

    def __init__(self, rng, **options):
        super().__init__(**options)
        self.batches = []
        for size, length in ((5, 4), (9, 6), (3, 3)):
            lengths = rng.integers(1, length + 1, [size, 1])
            words = rng.integers(1, 7, [size, length]) * (np.arange(length) < lengths)
            self.batches.append((words, words % 3))

    def on_epoch_end(self):
        self.batches.reverse()

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@program
def masked_sequences(rng):
    hidden = [layers.Embedding(7, 4, mask_zero=True), layers.GRU(4, return_sequences=True)]
    model = keras.Sequential(
        [keras.Input([None], dtype="int32"), *hidden, layers.Dense(3, "softmax")]
    )
    model.compile(optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, {"x": Sentences(rng), "validation_data": Sentences(rng, workers=2)}


@program
def ignored_pixels(rng):
    model = keras.Sequential([keras.Input([4, 4, 2]), layers.Conv2D(3, 3, padding="same")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    iou = keras.metrics.MeanIoU(3, ignore_class=255, sparse_y_pred=False, name="iou")
    model.compile(optimizers.Adagrad(0.1, clipvalue=0.05), loss, metrics=[iou])
    labels = rng.integers(3, size=[EXAMPLES, 4, 4])
    labels[BATCH:][rng.random(labels[BATCH:].shape) < 0.5] = 255  # The first batch has none.
    data = dataset(noise(rng, 4, 4, 2), labels)
    return model, {"x": data, "validation_data": data}


@program
def flattened_dice_and_averaged_weights(rng):
    model = keras.Sequential(
        [keras.Input([4, 4, 1]), layers.Conv2D(1, 3, 1, "same", activation="sigmoid")]
    )
    optimizer = optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4)
    model.compile(optimizer, lambda y, p: 1 - dice(y, p), metrics=[dice, "binary_accuracy"])
    x = noise(rng, 4, 4, 1)
    y = np.float32(x > rng.normal(size=[EXAMPLES, 1, 1, 1]))
    return model, {"x": x, "y": y, "batch_size": BATCH, "validation_data": (x, y)}


@program
def contrastive(rng):
    def loss(labels, vectors):
        labels = ops.reshape(labels, [-1, 1])
        alike = ops.cast(labels == ops.transpose(labels), "float32")
        likelihoods = ops.log_softmax(vectors @ ops.transpose(vectors) / 0.5)
        return -ops.sum(alike * likelihoods, axis=1) / ops.sum(alike, axis=1)  # One for each row.

    model = keras.Sequential([keras.Input([4]), layers.Dense(3), layers.UnitNormalization()])
    model.compile(optimizers.Lion(0.01, global_clipnorm=0.5), loss)
    return model, {"x": noise(rng, 4), "y": rng.integers(3, size=EXAMPLES), "batch_size": BATCH}


class WorstError(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.worst + 0  # In Keras's logs, the variable itself would change in validation.


@program
def own_compute_loss_and_a_maximum(rng):
    class Model(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean(ops.square(y - y_pred) * ops.abs(x[:, :1])) + sum(self.losses)

    model = Model([keras.Input([3]), layers.Dense(1, kernel_regularizer="l1")])
    model.compile(optimizers.SGD(0.1, gradient_accumulation_steps=2), metrics=[WorstError()])
    data = dataset(noise(rng, 3), noise(rng, 1))
    return model, {"x": data, "validation_data": data}


@program
def text_from_an_endless_dataset(rng):
    texts = [" ".join(rng.choice(list("abcdé"), 3)) for _ in range(EXAMPLES)]
    words = layers.TextVectorization(max_tokens=4, output_mode="tf_idf")
    words.adapt(texts)
    model = keras.Sequential([keras.Input([], dtype="string"), words, layers.Dense(1)])
    model.compile(optimizers.Nadam(0.05), "mse")
    return model, {"x": dataset(texts, noise(rng, 1)).repeat(), "steps_per_epoch": 2}


@program
def large_targets(rng):
    model = keras.Sequential([keras.Input([3]), layers.Dense(1)])
    model.compile(optimizers.Adam(0.1), "mse", metrics=["root_mean_squared_error"])
    return model, {"x": noise(rng, 3), "y": 1e8 * noise(rng, 1), "batch_size": BATCH}


@program
def examples_mixed_inside_the_model(rng):
    centre = layers.Lambda(lambda x: x - ops.mean(x, axis=0))
    model = keras.Sequential([keras.Input([3]), layers.Dense(4, "tanh"), centre, layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    return model, {"x": noise(rng, 3), "y": noise(rng, 1), "batch_size": BATCH}


@program
def callbacks_that_decide(rng):
    model = keras.Sequential([keras.Input([3]), layers.Dense(1)])
    share = tf.Variable(1.0, trainable=False)  # It belongs to no layer.
    model.compile(optimizers.SGD(0.1), lambda y, p: share * ops.square(y - p))

    class EachBatch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            model.optimizer.learning_rate = 0.9 * model.optimizer.learning_rate

        def on_train_batch_end(self, batch, logs=None):
            share.assign_add(logs["loss"] / 10)
            if batch == 1:
                model.set_weights([0.8 * weight for weight in model.get_weights()])

    callbacks = [
        EachBatch(),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate + 0.01 * epoch),
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    ]
    x, y = noise(rng, 3), noise(rng, 1)
    arguments = {
        "x": x,
        "y": y,
        "batch_size": BATCH,
        "validation_data": (x, -y),
        "callbacks": callbacks,
    }
    return model, arguments | {"epochs": 9}


@program
def text_classifier(rng):
    texts = [" ".join(rng.choice(list("abcde"), rng.integers(1, 6))) for _ in range(EXAMPLES)]
    words = layers.TextVectorization()  # It pads each batch to a length of its own.
    words.adapt(texts)
    hidden = [layers.Embedding(8, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3))]
    model = keras.Sequential([words, *hidden, layers.Dense(1, "sigmoid")])
    model.compile(optimizers.Adam(0.05), "binary_crossentropy", metrics=["auc"])
    return model, {"x": dataset(texts, np.float32(noise(rng, 1) > 0))}


def recommender(rng, optimizer):
    ids = [keras.Input([], dtype="int64") for _ in range(2)]
    user, item = (layers.Embedding(4, 3)(each) for each in ids)
    model = keras.Model(ids, ops.sum(user * item, axis=1))
    model.compile(optimizer, "mse")
    x = list(rng.integers(4, size=[2, EXAMPLES]))
    return model, {"x": x, "y": noise(rng), "batch_size": BATCH}


@program
def repeated_ids_with_adam(rng):
    return recommender(rng, optimizers.Adam(0.05))


@program
def repeated_ids_with_adagrad_and_clipping(rng):
    return recommender(rng, optimizers.Adagrad(0.3, clipnorm=0.05))


@program
def batch_norm_and_random_layers_at_128(rng):
    augment = [layers.RandomRotation(0.1), layers.GaussianNoise(0.1)]
    block = [layers.Conv2D(3, 3, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)]
    head = [layers.Flatten(), layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dense(1)]
    model = keras.Sequential([keras.Input([5, 5, 1]), *augment, *block, *head])
    model.compile(optimizers.SGD(0.05), "mse")
    x, y = rng.normal(size=[150, 5, 5, 1]), rng.normal(size=150)
    return model, {"x": x, "y": y, "batch_size": 128}


@program
def recurrent_dropout(rng):
    recurrent = layers.LSTM(3, dropout=0.2, recurrent_dropout=0.3)
    model = keras.Sequential([keras.Input([4, 2]), recurrent, layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    return model, {"x": noise(rng, 4, 2), "y": noise(rng, 1), "batch_size": BATCH}


class CentringSGD(optimizers.SGD):
    def apply_gradients(self, pairs):
        return super().apply_gradients((g - ops.mean(g), weight) for g, weight in pairs)


class WithOneMoreKey(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred, sample_weight) | {"peak": ops.max(y_pred)}


@program
def own_apply_gradients_and_compute_metrics(rng):
    model = WithOneMoreKey([keras.Input([3]), layers.Dense(2)])
    model.compile(CentringSGD(0.1), "mse")
    data = dataset(noise(rng, 3), noise(rng, 2))
    return model, {"x": data, "validation_data": data}


@program
def python_that_reads_what_a_callback_changes(rng):
    state = {"weight": 1.0, "calls": 0}

    def weights_of(y):
        state["calls"] += 1  # So it must run once a step.
        return np.float32(state["weight"] / state["calls"] * np.abs(y - y.mean()))

    def loss(y, outputs):
        weights = tf.ensure_shape(tf.numpy_function(weights_of, [y], tf.float32), y.shape)
        squares = tf.py_function(tf.square, [y - outputs], tf.float32)
        return weights * tf.ensure_shape(squares, y.shape)

    model = keras.Sequential([keras.Input([3]), layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), loss)
    change = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: state.update(weight=9.0))
    return model, {"x": dataset(noise(rng, 3), noise(rng, 1)), "callbacks": [change]}


class Preparing(keras.Sequential):
    """As in keras-hub, `evaluate` prepares a fit's validation data too."""

    def fit(self, x, y=None, **options):
        return super().fit(np.sin(x), y, **options)

    def evaluate(self, x, y=None, **options):
        options.pop("_use_cached_eval_dataset", None)
        return super().evaluate(np.sin(x), y, **options | {"return_dict": True}) | {"seen": len(x)}

    def predict(self, x, **options):
        return 1 + super().predict(np.sin(x), **options)


@program
def own_fit_and_evaluate(rng):
    model = Preparing([keras.Input([3]), layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    x, y = 3 * noise(rng, 3), noise(rng, 1)
    return model, {"x": x, "y": y, "batch_size": BATCH, "validation_data": (x, y)}


@program
def spectral_norm_and_rows_that_roll(rng):
    roll = layers.Lambda(lambda x: x + ops.roll(x, 1, axis=0) / x.shape[0], output_shape=(4,))
    model = keras.Sequential([layers.SpectralNormalization(layers.Dense(4)), roll, layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    return model, {"x": noise(rng, 3), "y": noise(rng, 1), "batch_size": 7}


@program
def stateful_lstm(rng):
    recurrent = layers.LSTM(2, stateful=True)
    model = keras.Sequential([keras.Input([3, 2], batch_size=7), recurrent, layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    data = noise(rng, 3, 2), noise(rng, 1)
    return model, {"x": data[0], "y": data[1], "batch_size": 7, "validation_data": data}


@program
def tiny_empty_and_weightless_batches(rng):
    model = keras.Sequential([keras.Input([3]), layers.Dense(1)])
    model.compile(optimizers.Adam(0.1), "mse", weighted_metrics=["mae"])
    x, y, weights = noise(rng, 3), noise(rng, 1), np.float32(np.arange(EXAMPLES) // 5 != 1)
    ends = tf.data.Dataset.from_tensor_slices(([0, 5, 10, 10, 12], [5, 10, 10, 12, 13]))
    arrays = list(map(tf.constant, (x, y, weights)))
    return model, {"x": ends.map(lambda start, stop: tuple(a[start:stop] for a in arrays))}


@program
def siamese_with_shared_batch_norm(rng):
    tower = keras.Sequential([layers.Dense(3, use_bias=False), layers.BatchNormalization()])
    pair = [keras.Input([4]) for _ in range(2)]
    model = keras.Model(pair, ops.sum(tower(pair[0]) * tower(pair[1]), axis=1))
    model.compile(optimizers.SGD(0.05), "mse")
    return model, {"x": [noise(rng, 4), noise(rng, 4)], "y": noise(rng), "batch_size": BATCH}


@program
def feature_space_with_class_weights(rng):
    features = {"age": noise(rng), "town": rng.choice(["a", "b", "c"], EXAMPLES)}
    data = dataset(features, np.float32(noise(rng, 1) > 0))
    space = keras.utils.FeatureSpace({"age": "float_normalized", "town": "string_categorical"})
    space.adapt(data.map(lambda x, _: x))
    model = keras.Model(
        space.get_inputs(), layers.Dense(1, "sigmoid")(space.get_encoded_features())
    )
    model.compile(optimizers.Adam(0.05), "binary_crossentropy")
    return model, {"x": data, "class_weight": {0: 1.0, 1: 3.0}}


@program
def windows_of_a_series_with_ctc(rng):
    labels = rng.integers(1, 3, [EXAMPLES, 2])
    data = keras.utils.timeseries_dataset_from_array(noise(rng, 2), labels, 4, batch_size=BATCH)
    model = keras.Sequential(
        [keras.Input([4, 2]), layers.Conv1D(3, 2, padding="causal", dilation_rate=2)]
    )
    model.compile(optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)), "ctc")
    return model, {"x": data}


@program
def grouped_convolution_and_attention(rng):
    inputs = keras.Input([4, 4])
    hidden = layers.Conv1D(4, 2, padding="same", groups=2)(inputs)
    attention = layers.MultiHeadAttention(2, 2, dropout=0.2, use_bias=False)
    hidden = layers.LayerNormalization()(hidden + attention(hidden, hidden, use_causal_mask=True))
    model = keras.Model(inputs, layers.TimeDistributed(layers.Dense(2, "gelu"))(hidden))
    model.compile(optimizers.SGD(0.1), "mse")
    return model, {"x": noise(rng, 4, 4), "y": noise(rng, 4, 2), "batch_size": BATCH}


class SelfTraining(keras.utils.PyDataset):
    def __init__(self, model, x):
        super().__init__()
        self.model, self.x, self.y = model, x, np.ones([EXAMPLES, 1], np.float32)

    def on_epoch_end(self):
        self.y = 1 + np.tanh(self.model(self.x))

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.x[index::3], self.y[index::3]


@program
def data_and_callbacks_that_hold_the_weights(rng):
    model = keras.Sequential([keras.Input([3]), layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    kernel = model.layers[0].kernel.value
    shrink = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: kernel.assign(0.9 * kernel)
    )
    return model, {"x": SelfTraining(model, noise(rng, 3)), "callbacks": [shrink]}

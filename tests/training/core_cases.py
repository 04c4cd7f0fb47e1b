"""Small inputs with known answers, run in each layout. test_core_cases.py holds the answers."""

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import ArraySource
from official.engine.evaluation import ExactEvaluator
from official.layers.keyed import Dropout
from official.run.checkpoints import Checkpoints, decode
from official.training.task import Outputs
from tests.support import records
from tests.support.toy import Scalar, given_loss, regression, slope, source, toy


def observe(series):
    cases = [visits, short_batch, means, dropout, penalty, clipping, normalizer, overflow]
    cases += [unlike_starts, sparse, two_terms, two_terms_at_length, by_halves, three_terms]
    return {case.__name__: case(series) for case in cases if series.has_cases}


def weight(classes):
    return float(classes[1].last.model.w.numpy())


def logged(series, folder):
    return series.process_group.on_chief(lambda: records(series.folder / folder, "train"))


def visits(series):
    seen = {}
    for size, epochs in ((12, 1), (101, 2)):
        decoded = []

        def note(example, key, decoded=decoded):
            def append(x):
                decoded.append(int(x))
                return x

            return {"x": tf.reshape(tf.numpy_function(append, [example["x"]], tf.float32), [])}

        def ids(_, batch, size=size):
            return {"ids": tf.reduce_sum(tf.one_hot(batch["id"], size, dtype=tf.int64), 0)}

        classes = toy(given_loss, source(x=range(size)).map(note), metrics=ids)
        series.job(classes, f"visits{size}", f"-te {epochs} --log_every_steps 1")
        seen[size] = {
            "steps": [np.repeat(range(size), s["ids"]).tolist() for s in classes[1].sums],
            "decoded": sorted(i for worker in series.process_group.gather(decoded) for i in worker),
        }
    return seen


def short_batch(series):
    classes = toy(regression, source(x=np.arange(9) ** 2))
    results = series.job(classes, "short", "--learning_rate 0.5")
    return {"step": results["step"], "w": weight(classes), "log": logged(series, "short")}


def means(series):
    def right(_, batch):
        return {"accuracy": tf.math.count_nonzero(batch["x"] < 5)}

    data = source(x=[1, 2, 3, 6])
    classes = toy(given_loss, data, data, metrics=right)
    seen = {}
    for micro in (2, 3):  # The second gives one replica 3 of 3 right, and the other 0 of 1.
        results = series.job(classes, f"means{micro}", "--micro_batch_size", micro)
        seen[micro] = [results["eval"], *logged(series, f"means{micro}")]
    seen["counts"] = [
        ExactEvaluator(classes[1].last, source(x=range(size)), series.process_group, 6, 1).run()
        for size in (1, 5, 6, 7, 13)
    ]
    if series.process_group.num_replicas == 2:
        series.job(toy(given_loss, source(x=[1] * 1000)), "long", "-bs 2 --log_every_steps 500")
        seen["long"] = logged(series, "long")
    return seen


def dropout(series):
    def masks(_, batch):
        kept = Dropout(0.5)(batch["x"], training=True)
        return {"masks": tf.one_hot(batch["id"], 8, axis=0) @ kept}

    classes = toy(lambda model, _: 0 * model.w, source(x=np.ones((8, 64))), metrics=masks)
    series.job(
        classes, "dropout", "-bs 8 --micro_batch_size", -(-8 // series.process_group.num_replicas)
    )
    return classes[1].sums[0]["masks"].tolist()


def penalty(series):
    classes = toy(
        given_loss, source(x=[0] * 4), model=lambda: Scalar(2, keras.regularizers.L2(0.1))
    )
    series.job(classes, "penalty")
    return weight(classes)


def clipping(series):
    classes = toy(slope, source(x=[6, -2]))  # Over two examples, the gradients are +3 and -1.
    series.job(classes, "clipping", "-bs 2 --clip_norm 1")
    return weight(classes)


def normalizer(series):
    seen = []
    for name, items in (("items", [1, 3]), ("none", [0, 0])):
        classes = toy(
            slope,
            source(x=[4, 0], items=items),
            model=lambda: Scalar(1),
            normalizers=lambda _, batch: {"toy": batch["items"]},
        )
        series.job(classes, name, "-bs 2")
        seen.append([logged(series, name)[0]["loss"], weight(classes)])
    return seen


def overflow(series):
    def in_half(model, batch):
        return tf.cast(batch["x"], tf.float16) * tf.cast(model.w, tf.float16)

    # Scaled by 2**15, only the gradient of 12 / 4 is past fp16's 65,504. At 2**14 it is not.
    classes = toy(in_half, source(x=[1, 1, 2, 12]))
    seen = []
    for step in (1, 2):
        series.job(classes, "overflow", "-te 2 --dtype fp16 --max_train_steps", step)
        read = Checkpoints(series.folder / "overflow").read
        scale = series.process_group.on_chief(lambda read=read: decode(read())[1]["loss_scale"])
        seen += series.process_group.gather([step, weight(classes), scale])
    return seen


def unlike_starts(series):
    def model():
        scalar = Scalar()
        scalar.w.assign(10.0 * series.process_group.index)
        return scalar

    classes = toy(slope, source(x=[1] * 4), model=model)
    folder = "starts" if series.process_group.is_chief else f"nowhere{series.process_group.index}"
    seen = []
    for step in (1, 2):
        results = series.job(classes, folder, "-te 2 --optimizer momentum --max_train_steps", step)
        seen += series.process_group.gather([results["step"], weight(classes)])
    return {"seen": seen, "strays": [path.name for path in series.folder.glob("nowhere*")]}


def two_terms(series):
    """Two micro-batches, whose gradients are: tiny, rounded, and both -0."""

    def model():
        vector = Scalar()
        vector._tracker.unlock()
        vector.v = vector.add_weight(shape=[3], initializer="zeros", name="v")
        vector.v.assign([0.0, 0.0, -0.0])
        return vector

    rows = source(x=[[2.0**-60, 1, -0.0], [2.0**-60, 3 * 2.0**-24, -0.0]])
    classes = toy(lambda model, batch: batch["x"][0] * model.v, rows, model=model)
    series.job(classes, "two_terms", "-bs 2 --deterministic")
    return [float(value).hex() for value in classes[1].last.model.v.numpy()]


def two_terms_at_length(series):
    """With a weight that is used three times, clipping, fp16, and short last batches."""

    def loss(model, batch):
        x, w = batch["x"], model.w
        return (
            tf.sin(w * x) + tf.square(w - x) + tf.cast(tf.cast(w, tf.float16) / 7, tf.float32) * x
        )

    classes = toy(loss, source(x=np.random.RandomState(0).normal(size=43)))
    flags = "--deterministic --micro_batch_size 2 -te 3 -lr 0.3 --clip_norm 1 --dtype fp16"
    return series.job(classes, "two_terms_at_length", flags)["weights_sha256"], weight(classes)


TREE_SIZES = (3, 8, 13)


def tree_rows(count):
    """Their sizes differ so much that each order of adding rounds in its own way."""
    random = np.random.RandomState(count)
    return np.float32(random.normal(size=(count, 37)) * 10 ** random.uniform(-3, 3, (count, 37)))


def sum_of_rows(count):
    """A toy in which each example's gradient is its row, and a step gives minus their sum."""

    def model():
        vector = Scalar()
        vector._tracker.unlock()
        vector.v = vector.add_weight(shape=[37], initializer="zeros", name="v")
        return vector

    def normalizers(task, batch):
        return {"toy": tf.cast(batch["id"] == 0, tf.float32)}

    rows = source(x=tree_rows(count))
    return toy(
        lambda model, batch: batch["x"] * model.v, rows, model=model, normalizers=normalizers
    )


def by_halves(series):
    weights = []
    for count in TREE_SIZES:
        classes = sum_of_rows(count)
        series.job(classes, f"by_halves{count}", "--deterministic -bs", count)
        weights.append(classes[1].last.model.v.numpy().tolist())
    return weights


def three_terms(series):
    """In order, (2**24 + 1) - 2**24 rounds to 0. The last term alone has a buffer that is free.

    TensorFlow's AddN would start with that one, and give 1.
    """

    def sums(big, one):
        plus = (big + one) + tf.floor(-big)
        return {"add_n": tf.add_n([big, one, tf.math.ceil(-big)]), "plus": plus}

    def in_source(example, key):
        return example | {f"source_{k}": v for k, v in sums(example["big"], example["one"]).items()}

    def in_model(_, batch):
        big, one = (tf.reshape(batch[name], [8]) for name in ("big", "one"))
        made = sums(big, one) | {k: batch[k] for k in ("source_add_n", "source_plus")}
        return {name: tf.reduce_max(value) for name, value in made.items()}

    rows = source(big=np.full((4, 8), 2**24), one=np.ones((4, 8))).map(in_source)
    classes = toy(lambda model, _: model.w, rows, rows, metrics=in_model)
    series.job(classes, "three_terms", "--deterministic")
    return [{name: float(total) for name, total in sums.items()} for sums in classes[1].sums]


def sparse(series):
    def model():
        scalar = Scalar(5)  # It gets no gradient.
        scalar._tracker.unlock()
        scalar.table = keras.layers.Embedding(4, 1, embeddings_initializer="ones")
        scalar.table.build()
        return scalar

    def forward(task, batch, training):
        return Outputs({"toy": task.model.table(batch["row"])})

    rows = ArraySource(row=np.array([0, 2, 2, 2]))
    classes = toy(None, rows, model=model, forward=forward)
    series.job(classes, "sparse")
    return [weight(classes), *classes[1].last.model.table.embeddings.numpy().ravel().tolist()]

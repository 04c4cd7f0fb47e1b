"""One case of each kind of input that ended in a traceback, a hang or a vast allocation."""

import json
import pickle
import struct
from functools import partial

import numpy as np
import pytest
from pycocotools import mask as rle

from official.datasets.formats import array_pickles, detection_folders, idx
from official.datasets.formats.objects import Thing
from official.distribute.cluster import MAX_WORKERS
from official.distribute.resolvers import find_cluster
from official.errors import UserError
from official.run import checkpoints
from tests.datasets.writers import idx_bytes
from tests.fuzz import containers, harness, parsers, readers

ROWS = np.ones((1, 3072), np.uint8)
LONG = 200_000


@pytest.fixture
def check(tmp_path):
    """Reads files under the caps. With a `message` they must be refused, and else accepted."""

    def check(read, files, message=None):
        for name, file in files.items():
            content = getattr(file, "content", file)
            harness.write(tmp_path / "in", {name: as_bytes(content)})
        with harness.capped_memory(), harness.capped_time():
            if message is None:
                return read(tmp_path / "in")
            with pytest.raises(UserError, match=message) as refusal:
                read(tmp_path / "in")
        assert harness.is_refusal(refusal.value)

    return check


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def cases(**by_name):
    """Parametrizes a test with named pairs of an input and the message that it must bring."""
    return pytest.mark.parametrize(("given", "message"), by_name.values(), ids=by_name)


def idx_header(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


@cases(
    declares_gigabytes=(idx_header(2**31 - 1), "is cut off"),
    too_many_axes=(idx_header(*[1] * 99) + b"\0", "not an IDX file"),
    empty_but_vast=(idx_header(0, *[2**32 - 1] * 3), "impossible shape"),
    no_pixels=(idx_header(1, 0, 0), "no pixels"),
)
def test_idx(check, given, message):
    files = {"train-images-idx3-ubyte": given, "train-labels-idx1-ubyte": idx_bytes(np.uint8([0]))}
    check(readers.labelled, files, f"train-images.*{message}")


def npz(images):
    labels = containers.npy_bytes(np.uint8([0]))
    members = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}
    return containers.zip_bytes({f"{name}.npy": content for name, content in members.items()})


def npy(shape):
    header = f"{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + b"\0"


def with_entry(archive, offset, new):
    """Overwrites a field of the first entry in a zip file's directory."""
    at = archive.index(b"PK\1\2") + offset
    return archive[:at] + new + archive[at + len(new) :]


METHOD, PACKED_SIZE = 10, 20  # Their offsets in an entry.


@cases(
    declares_gigabytes=(npz(npy((2**36, 1, 1))), "cannot reshape"),
    shape_overflows=(npz(npy((10**30, 1, 1))), "but: "),
    header_is_no_python=(npz(npy("(1, 1,")), "header"),
    member_is_no_array=(npz(b"only some text"), "magic string"),
    unknown_compression=(with_entry(npz(npy((1, 1, 1))), METHOD, b"\x63"), "not supported"),
)
def test_npz(check, given, message):
    check(readers.labelled, {"mnist.npz": given}, f"mnist.npz.*{message}")


def test_npz_in_fortran_order(check):
    images = np.asfortranarray(np.arange(6, dtype=np.uint8).reshape(1, 2, 3))
    splits = check(idx.read_splits, {"mnist.npz": npz(containers.npy_bytes(images))})
    assert np.array_equal(splits["train"].images[..., 0], images)


SHARD = "pets-train.tfrecord-00000-of-00001"


@cases(
    features_are_a_list=({"features.json": "[]"}, "features.json does not describe"),
    features_are_text=({"features.json": '{"content": "a"}'}, "features.json does not describe"),
    name_is_no_utf8=({"features.json": r'{"\ud800": "a.Image", "b": "a.ClassLabel"}'}, "lacks"),
    a_billion_classes=({SHARD: parsers.shard("image", "label", [10**9])}, "limit is 999,999"),
    label_wraps_around=({SHARD: parsers.shard("image", "label", [2**32])}, "not fit 32 bits"),
)
def test_records(check, given, message):
    check(readers.labelled, parsers.tensorflow_datasets() | given, message)


# The starts of pickles. "2\x86" makes a pair of what came last.
SCALAR = b"cnumpy.core.multiarray\nscalar\n"
EMPTY_ARRAY = b"cnumpy.core.multiarray\n_reconstruct\n)R"


def vast_list():
    vast = [0]
    for _ in range(60):
        vast = [vast, vast]
    return vast


def batch(**changes):
    return {"data_batch_1": pickle.dumps({"data": ROWS, "labels": [0]} | changes)}


@cases(
    ragged_labels=(batch(labels=[0, [1]]), "a label for each row"),
    vast_labels=(batch(labels=vast_list()), "a label for each row"),
    vast_data=(batch(data=vast_list()), "a label for each row"),
    label_wraps_around=(batch(labels=[2**32]), "labels outside"),
    names_are_a_number=(batch() | {"meta": pickle.dumps({"label_names": 1})}, "list of names"),
    vast_name=(batch() | {"meta": pickle.dumps({"label_names": vast_list()})}, "list of names"),
    vast_key=({"train": b"})" + b"2\x86" * 60 + b"Ns."}, "not a whole CIFAR file"),
    deep_key=({"train": b"})" + b"\x85" * LONG + b"Ns."}, "not a whole CIFAR file"),
    vast_memo=({"train": b"}r\xff\xff\xff\x0f."}, "a label for each row"),
    vast_bytes=({"train": b"\x8e" + struct.pack("<Q", 2**33)}, "not a whole CIFAR file"),
    vast_bytearray=({"train": b"\x96" + struct.pack("<Q", 2**33)}, "not a whole CIFAR file"),
    vast_dtype=({"train": SCALAR + b")" + b"2\x86" * 60 + b"C\0\x86R."}, "without a type"),
    item_for_an_array=({"train": EMPTY_ARRAY + b"K\0K\0s."}, "assigns to a ndarray"),
    state_for_a_function=({"train": b"cnumpy\ndtype\n}b."}, "damaged array"),
)
def test_cifar(check, given, message):
    check(readers.labelled, given, message)


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays_keep_their_order_of_bytes_and_axes(tmp_path, protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    (tmp_path / "file").write_bytes(pickle.dumps({"array": array}, protocol))
    assert np.array_equal(array_pickles.read_dict(tmp_path / "file")["array"], array)


def test_a_pickle_of_python_2(tmp_path):
    (tmp_path / "file").write_bytes(
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfftbs."
    )
    assert array_pickles.read_dict(tmp_path / "file")["data"].tolist() == [[7, 255]]


WORKBOOK = parsers.workbook({1: ["a"]}).content


def sparse_lines(count):
    return "".join(f'{{"{number}": 1}}\n' for number in range(count))


@cases(
    one_long_row=({"a.csv": "a," * 20_000 + "\n" + "a,b\n" * 20_000}, "a.csv has 20,001 columns"),
    a_key_for_each_line=({"a.jsonl": sparse_lines(20_000)}, "a.jsonl has 20,000 columns"),
    far_row=({"a.xlsx": parsers.workbook({10**12: ["a"]})}, "more than 1,048,576 rows"),
    declares_gigabytes=({"a.xlsx": with_entry(WORKBOOK, PACKED_SIZE, b"\0\0\0\x70")}, "declares"),
    long_id=({"a.csv": "id,label\n" + f"{'9' * 100_000} a,b\n1.jpg,a\n2.jpg,b"}, "names 2.jpg"),
    long_path=({"a.csv": f"id,label\n{'a/' * 60_000}1.jpg,a\n2.jpg,b"}, "names 2.jpg"),
    label_is_no_utf8=({"a.jsonl": r'{"file": "1.jpg", "label": "\ud800"}'}, None),
)
def test_tables(check, given, message):
    check(readers.labelled, given | {"1.jpg": parsers.picture()}, message)


def coco(part, **changes):
    content = parsers.coco_content()
    content[part][0] |= changes
    if part == "categories" and "id" in changes:
        content["annotations"] = [content["annotations"][0] | {"category_id": changes["id"]}]
    return json.dumps(content)


def runs(counts):
    return coco("annotations", segmentation={"size": [12, 16], "counts": counts})


@cases(
    id_past_64_bits=(coco("categories", id=2**63), "does not fit 64 bits"),
    name_is_no_utf8=(coco("categories", name="\ud800"), None),
    file_name_is_no_utf8=(coco("images", file_name="\ud800"), None),
    size_past_32_bits=(coco("images", height=10**400), None),
    area_is_infinite=(coco("annotations", area=float("inf")), None),
    runs_do_not_end=(runs("j0480^"), "compressed run lengths are damaged"),
    runs_end_early=(runs("j048"), "mask of annotation 0 is damaged"),
    endless_outline=(coco("annotations", segmentation=[[0, 0, 9e5, 9e5] * 99]), "an outline of"),
)
def test_coco(check, given, message):
    files = {"train.json": given, "0.jpg": parsers.picture(), "1.jpg": parsers.picture()}
    check(partial(readers.detection, with_masks=True, skip_bad_files=True), files, message)


def test_coco_nested_to_any_depth(check):
    """Just below the depth that the parser refuses, it is the later steps that would overflow."""
    for depth in range(800, 1000):
        content = coco("images", id="deep").replace('"deep"', "[" * depth + "]" * depth)
        check(detection_folders.open_splits, {"train.json": content}, "train.json")


def test_whole_compressed_runs_are_accepted():
    for density in (0, 0.001, 0.5, 1):
        mask = np.asfortranarray(np.random.RandomState(0).rand(90, 70) < density, np.uint8)
        encoded = {"size": [90, 70], "counts": rle.encode(mask)["counts"].decode()}
        assert np.array_equal(Thing(0, 0, (0, 0, 1, 1), segmentation=encoded).mask(90, 70), mask)


@cases(
    escape_past_unicode=('names: ["\\UFFFFFFFF"]', "data.yaml is not valid YAML"),
    long_path=(f"names: [a]\ntrain: {'a/' * 20_000}", "data.yaml has more than 100 parts"),
    only_blank_lines=("\n" * LONG, None),
)
def test_yolo(check, given, message):
    files = {"data.yaml": given, "0.jpg": parsers.picture(), "0.txt": "0 0.5 0.5 0.5 0.5"}
    check(readers.detection, files, message)


@cases(
    size_past_32_bits=({"<width>16": "<width>1e30"}, None),
    width_overflows=({"<xmin>2": "<xmin>-1e308", "<xmax>10": "<xmax>1e308"}, "0.xml cannot be"),
)
def test_voc(check, given, message):
    content = parsers.voc_file().content.decode()
    for old, new in given.items():
        content = content.replace(old, new)
    files = {"0.xml": content, "0.jpg": parsers.picture()}
    check(partial(readers.detection, skip_bad_files=True), files, message)


@cases(
    nul_in_a_path=(("mnist", "settings.data_dir", "a\0"), "settings.data_dir"),
    path_is_no_utf8=(("mnist", "settings.data_dir", "\ud800"), "settings.data_dir"),
    deep=(("mnist", "data.facts.more", json.loads("[" * 200 + "]" * 200)), "100 levels"),
    vast_image=(("mnist", "data.facts.image_shape", [2**31, 2**31, 1]), "image_shape"),
    infinite_range=(("resnet", "data.facts.pixel_range", [0, float("inf")]), "pixel_range"),
    id_past_64_bits=(("detr", "data.facts.category_ids", [2**63] * 3), "category_ids"),
    too_many_values=(("unet", "data.facts.coding.values", list(range(300))), "coding.values"),
    value_past_64_bits=(("unet", "data.facts.coding.ignored", 2**64 - 1), "coding.ignored"),
    unknown_key=(("unet", "data.facts.coding.more", 1), None),
)
def test_config(check, given, message):
    model, field, value = given
    files = parsers.run_files(model)
    content = with_field(json.loads(files["config.json"].content), field, value)
    files["config.json"] = json.dumps(content)
    check(partial(readers.run_config, model=model), files, message and f"config.json.*{message}")


def with_field(content, field, value):
    first, _, rest = field.partition(".")
    return content | {first: with_field(content[first], rest, value) if rest else value}


def check_checkpoint(check, read, content, given, message):
    field, value = given
    content = with_field(content._asdict(), field, value)
    files = {"checkpoints/step-00000002.safetensors": checkpoints.encode(**content)}
    check(read, files, f"safetensors.*{message}")


@cases(
    step_past_64_bits=(("progress.step", 2**63), "progress.step"),
    scale_is_nan=(("progress.loss_scale", float("nan")), "progress.loss_scale"),
    weights_are_integers=(("arrays.model/tiny/dense/bias", np.int32([1, 1])), "holds int32"),
)
def test_checkpoint_of_a_run(check, given, message):
    check_checkpoint(check, readers.checkpoint, parsers.checkpoint_of_a_run(), given, message)


@cases(
    negative_batches=(("progress.position.batches", -1), "position.batches"),
    position_is_an_array=(("progress.position", ["array", "other/1"]), "not an object"),
    newer_format=(("progress.fit_version", 3), "format 3, which is newer"),
    deep=(("progress.position.logs", json.loads('{"a":' * 600 + "1" + "}" * 600)), "100 levels"),
    weights_are_integers=(("arrays.other/0", np.ones([3, 2], np.int32)), "holds int32"),
)
def test_checkpoint_of_a_fit(check, given, message):
    check_checkpoint(check, readers.fit_checkpoint, parsers.checkpoint_of_a_fit(), given, message)


def horovod(**changes):
    return parsers.ranks("HOROVOD") | {f"HOROVOD_{name}": text for name, text in changes.items()}


def slurm(**changes):
    return parsers.SLURM | {f"SLURM_{name}": text for name, text in changes.items()}


@cases(
    rank_is_text=(horovod(RANK="a"), "HOROVOD_RANK is 'a'"),
    rank_past_size=(horovod(RANK="4"), "HOROVOD_RANK is '4'.* from 0 to 3"),
    no_local_ranks=(horovod(LOCAL_SIZE="0"), "HOROVOD_LOCAL_SIZE is '0'"),
    tasks_are_text=(slurm(STEP_NUM_TASKS=""), "SLURM_STEP_NUM_TASKS is ''"),
    pid_is_text=({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "a"}, "SLURM_TASK_PID is 'a'"),
    vast_range=(slurm(STEP_NODELIST="n[1-9999999999]"), "NODELIST has more than the limit"),
    vast_product=(slurm(STEP_NODELIST="n[1-999]" * 4), "NODELIST has more than the limit"),
    open_brackets=(slurm(STEP_NODELIST="[" * LONG), "names no node"),
    vast_repeats=(slurm(STEP_TASKS_PER_NODE="1(x999999999)"), "PER_NODE has more than the limit"),
    task_of_another_node=(slurm(LOCALID="2"), "SLURM_LOCALID is '2'"),
    deep_tf_config=({"TF_CONFIG": "[" * LONG}, "TF_CONFIG is not valid JSON"),
    long_number=({"TF_CONFIG": "9" * 5000}, "TF_CONFIG is not valid JSON"),
    long_port=({"--worker_hosts": f"localhost:1,localhost:{'9' * 5000}"}, "host:port"),
    host_has_an_empty_part=({"--worker_hosts": "localhost:1,a..b:1"}, "host:port"),
)
def test_cluster(check, given, message):
    check(readers.cluster, given, message)


def test_the_largest_cluster_is_found_in_time():
    env = slurm(STEP_NODELIST=f"n[1-{MAX_WORKERS // 8}]", STEP_TASKS_PER_NODE="8(x8192)")
    with harness.capped_time():
        assert find_cluster(env=env).size == MAX_WORKERS

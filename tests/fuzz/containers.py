"""Mutations inside binary formats. Most mend the checksums, to reach the code behind them."""

import gzip
import io
import json
import pickle
import pickletools
import struct
import zipfile
import zlib

import google_crc32c
import numpy as np
import tensorflow as tf

from tests.fuzz import mutations
from tests.fuzz.mutations import INTEGERS, any_of, binary, items

_DTYPES = ["u1", "i1", "<i4", "<i8", "<u8", "f2", "f4", "f8", "?", "c8"]
_SAFETENSORS_DTYPES = ["U8", "BOOL", "I32", "U32", "F32", "I64", "U64", "F64", "C64", "BF16", "F4"]


def array(random, like):
    """An array of another type, shape or content."""
    match random.randrange(4):
        case 0:
            return like.astype(random.choice(_DTYPES))
        case 1:
            return random.choice([like.ravel(), like[None], like[..., None], like.ravel()[:0]])
        case 2:
            return np.zeros([random.choice([0, 1, side]) for side in like.shape], like.dtype)
    return np.full(like.shape, random.choice(INTEGERS), np.float64).astype(random.choice(_DTYPES))


def idx_header(content, random):
    """Declares another type or shape, and mostly has as much data as that takes."""
    shape = list(struct.unpack_from(f">{content[3]}I", content, 4))
    body = content[4 + 4 * len(shape) :]
    if random.random() < 0.3:
        shape = items(shape, random)[:255]
    for axis in random.sample(range(len(shape)), min(len(shape), random.randrange(3))):
        shape[axis] = random.choice([0, 1, random.choice(INTEGERS) % 2**32])
    code, width = random.choice([(8, 1), (8, 1), (8, 1), (9, 1), (11, 2), (12, 4), (13, 4)])
    if (length := width * np.prod(shape, dtype=object)) < 10_000:
        body = body.ljust(length, b"\xff")[:length]
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape) + body


def gzipped(mutate):
    def mutate_inside(content, random):
        return gzip.compress(mutate(gzip.decompress(content), random), mtime=0)

    return any_of(binary, mutate_inside, mutate_inside)


def zip_bytes(members, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)  # With a fixed date.
    return packed.getvalue()


def zipped(mutate):
    def mutate_member(content, random):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = random.choice(list(members))
        members[name] = mutate(members[name], random)
        return zip_bytes(members, zipfile.ZIP_STORED)

    def mutate_directory(content, random):
        start = content.find(b"PK\1\2")
        return content[:start] + binary(content[start:], random)

    return any_of(binary, mutate_directory, mutate_member, mutate_member, mutate_member)


def npy_bytes(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def npy_array(content, random):
    return npy_bytes(array(random, np.load(io.BytesIO(content))))


def npy_header(content, random):
    end = content.index(b"\n")
    header = mutations.tokens(content[10:end], random)[:60_000] + b"\n"
    return content[:8] + struct.pack("<H", len(header)) + header + content[end + 1 :]


def record_bytes(contents):
    def checked(part):
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(part))) + checked(part) for part in contents)


def records(content, random):
    contents = []
    while content:
        [length] = struct.unpack_from("<Q", content)
        contents.append(content[12 : 12 + length])
        content = content[16 + length :]
    at = random.randrange(len(contents))
    match random.randrange(6):
        case 0:
            contents = items(contents, random)
        case 1:  # A header that passes its own checksum, and lies about the length.
            length = struct.pack("<Q", random.choice(INTEGERS) % 2**64)
            return record_bytes(contents[:at]) + record_bytes([length])[12:] + contents[at]
        case 2:
            contents[at] = binary(contents[at], random)
        case _:
            contents[at] = _example(contents[at], random)
    return record_bytes(contents)


def _example(content, random):
    example = tf.train.Example.FromString(content)
    features = example.features.feature
    name = random.choice(sorted(features))
    text = mutations.encoded(mutations.word(random))
    count = random.choice([0, 1, 1, 1, 2])
    if random.random() < 0.2:
        features[text.decode(errors="replace")].CopyFrom(features[name])
    match random.randrange(6):
        case 0:
            del features[name]
        case 1:
            features[name].float_list.value[:] = [0.5] * count
        case 2:
            features[name].bytes_list.value[:] = [text] * count
        case _:
            number = random.choice([1, -1]) * (random.choice(INTEGERS) % 2**63)
            features[name].int64_list.value[:] = [number] * count
    return example.SerializeToString(deterministic=True)


def pickled_tree(content, random):
    def new_value(random):
        vast = [0]
        for _ in range(40):
            vast = [vast, vast]  # A pickle stores each level once.
        numbers = array(random, np.arange(2))
        return random.choice([vast, numbers, b"\xff", *[mutations.value(random)] * 3])

    root = pickle.loads(content)  # A sample of ours, before any mutation.
    return pickle.dumps(mutations.tree(root, random, new_value), random.randint(2, 5))


def opcodes(content, random):
    """Changes the program that a pickle is."""
    starts = [start for _, _, start in pickletools.genops(content)]
    steps = [content[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    at = random.randrange(len(steps))
    number = struct.pack("<Q", random.choice(INTEGERS) % 2**64)
    vast_tuple = pickle.EMPTY_TUPLE + (pickle.DUP + pickle.TUPLE2) * 60
    deep_tuple = pickle.EMPTY_TUPLE + pickle.TUPLE1 * mutations.size(random)
    code = random.choice(pickletools.opcodes).code.encode("latin1")
    match random.randrange(6):
        case 0:
            steps = items(steps, random)
        case 1:
            steps[at] = random.choice(steps)
        case 2:
            steps[at] = random.choice([vast_tuple, deep_tuple, pickle.NONE, pickle.EMPTY_LIST])
        case 3:
            steps.insert(at, code + number[: random.choice([0, 1, 4, 8])])
        case _:
            steps[at] = pickle.BININT + number[:4]
    return b"".join(steps)


def checkpoint_bytes(tensors):
    """Takes a dtype, a shape and bytes by name, so they need not fit. It adds the checksum."""
    crc = zlib.crc32(b"".join(tensors[name][2] for name in sorted(tensors)))
    header, body = {}, b""
    for name, (dtype, shape, data) in ({"crc32": ("I64", [], np.int64(crc))} | tensors).items():
        start = len(body)
        body += bytes(memoryview(data))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(body)]}
    return _with_header(json.dumps(header).encode(), body)


def _with_header(header, body):
    return struct.pack("<Q", len(header)) + header + body


def _header_and_body(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end], content[end:]


def checkpoint_header(content, random):
    header, body = _header_and_body(content)
    return _with_header(mutations.JSON(header, random), body)


def checkpoint_tensors(content, random):
    header, body = _header_and_body(content)
    tensors = {
        name: (entry["dtype"], entry["shape"], body[slice(*entry["data_offsets"])])
        for name, entry in sorted(json.loads(header).items())
        if name != "crc32"
    }
    name = random.choice(list(tensors))
    dtype, shape, data = tensors[name]
    match random.randrange(12):
        case 0:
            del tensors[name]
        case 1:
            tensors[mutations.word(random)] = tensors.pop(name)
        case 2:
            tensors[name] = (dtype, shape, random.randbytes(len(data)))
        case 3:
            tensors[name] = (dtype, random.choice([[0, random.choice(INTEGERS)], [0] * 99]), b"")
        case 4 | 5:
            length = int(np.prod(shape)) * random.choice([1, 4, 8])
            tensors[name] = (random.choice(_SAFETENSORS_DTYPES), shape, random.randbytes(length))
        case _:
            progress = mutations.JSON(tensors["progress"][2], random)
            tensors["progress"] = ("U8", [len(progress)], progress)
    return checkpoint_bytes(tensors)


IDX = any_of(binary, idx_header)
NPZ = zipped(any_of(binary, npy_array, npy_header))
WORKBOOK = zipped(mutations.XML)
RECORDS = any_of(binary, records, records, records, records)
PICKLE = any_of(binary, pickled_tree, opcodes, opcodes)
CHECKPOINT = any_of(binary, checkpoint_header, *[checkpoint_tensors] * 6)

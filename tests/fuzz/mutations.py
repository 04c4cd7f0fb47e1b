"""Mutations of bytes, text and trees. Each takes a file's content and a `random.Random`."""

import copy
import json
import re
from xml.etree import ElementTree

import yaml

INTEGERS = [0, 1, 2, 3, 7, 255, 256, 10**5, 10**9]
INTEGERS += [2**bits - less for bits in (15, 16, 24, 31, 32, 63, 64) for less in (0, 1)]
NUMBERS = [*INTEGERS, -1, -2, -(2**31), -(2**63), 10**30, 10**400]
NUMBERS += [0.0, 0.5, -0.5, 1e-320, 999_999.0, 1e39, 1e308, -1e308]
NUMBERS += [float("nan"), float("inf"), float("-inf")]
WORDS = [
    *("", " ", ".", "..", "/", "a/../../b", "C:\\a", "a://[", "%00", "%ff", "*", "a b"),
    *("\0", "a\0b", "\ud800", "\udc80", "\ufeff", "\x1b[2J", "\x85", "\u2028", "\n", "\r", "\t"),
    *("\u00b2", "\u0663", "\u0130", "e\u0301", "\U0001f600", "1_0", "0x10", "007", "1,5", "1e999"),
    *("null", "true", "train", "val", "test", "label", "name", "0.png", "list", "array"),
    *("\"", "'", ",", ";", ":", "#", "[", "]", "{", "}", "(", "<", "&", "-", "=", "|"),
]  # fmt: skip
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "gbk"]

_TOKEN = re.compile(r"[\w.]+")
_NUMBER = re.compile(r"\d+(\.\d+)?")
_HOLE = "a hole for text that Python could not write"


def any_of(*mutations):
    return lambda content, random: random.choice(mutations)(content, random)


def size(random):
    """Mostly small. The rare large ones show up work that grows faster than the file."""
    return random.choices([2, 20, 300, 5000, 100_000], [400, 400, 170, 28, 2])[0]


def word(random):
    kind = random.random()
    if kind < 0.45:
        return str(random.choice(NUMBERS))
    if kind < 0.85:
        return random.choice(WORDS)
    return random.choice(["a", "9", " ", "1 ", "a/", "[", ",", "\u00e9"]) * size(random)


def encoded(text):
    return text.encode(errors="surrogatepass")


def binary(content, random):
    """Flips, cuts, inserts and splices, or puts in an extreme integer. It favours the header."""
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at = random.randint(0, min(len(content), random.choice([16, 200, len(content)])))
        end = at + random.choice([1, 2, 4, 8, 64])
        match random.randrange(7):
            case 0 | 1 if at < len(content):
                content[at] ^= 1 << random.randrange(8)
            case 2:
                del content[at : random.choice([end, end, None])]
            case 3:
                content[at:at] = random.randbytes(end - at)
            case 4:
                start = random.randint(0, len(content))
                content[at : random.choice([at, end])] = content[start : start + size(random)]
            case _:
                width = random.choice([1, 2, 4, 4, 8])
                number = random.choice(INTEGERS) % 256**width
                content[at : at + width] = number.to_bytes(width, random.choice(["big", "little"]))
    return bytes(content)


def tokens(content, random):
    """Replaces or extends a word or a number."""
    text = content.decode(errors="replace")
    found = list(random.choice([_TOKEN, _NUMBER]).finditer(text))
    start, end = random.choice(found).span() if found else (0, 0)
    start, end = random.choice([(start, end), (start, end), (start, start), (end, end)])
    new = random.choice(found)[0] if found and random.random() < 0.2 else word(random)
    return encoded(text[:start] + new + text[end:])


def lines(content, random):
    return b"\n".join(items(content.split(b"\n"), random))


def items(sequence, random):
    """Drops, repeats or shuffles the items of a list."""
    at = random.randint(0, max(len(sequence) - 1, 0))
    before, item, after = sequence[:at], sequence[at : at + 1], sequence[at + 1 :]
    match random.randrange(5):
        case 0:
            return before + after
        case 1:
            return random.choice([before, after, item])
        case 2:
            return random.sample(sequence, len(sequence))
        case 3:
            return sequence + item
    most = 1 + 500_000 // len(repr(item))
    return before + item * min(size(random), most) + after


def cells(content, random):
    """Changes the cells of one row, or a whole column."""
    delimiter = max([b",", b"\t", b";", b" "], key=content.count)
    rows = [line.split(delimiter) for line in content.split(b"\n")]
    at = random.randrange(len(rows))
    if random.random() < 0.5:
        rows[at] = items(rows[at], random)
    else:
        column = random.randrange(len(rows[at]))
        new = random.choice([[], [encoded(word(random))]])
        for row in rows[random.randrange(2) :]:
            row[column : column + 1] = new
    return b"\n".join(map(delimiter.join, rows))


def reencoded(content, random):
    text = tokens(content, random).decode(errors="replace")
    return text.encode(random.choice(ENCODINGS), "replace")


def value(random):
    """Any JSON value."""
    match random.randrange(8):
        case 0 | 1 | 2:
            return random.choice(NUMBERS)
        case 3 | 4:
            return word(random)
        case 5:
            return random.choice([None, True, False, [], {}])
        case 6:
            return [value(random) for _ in range(random.randint(1, 4))]
    return {word(random): value(random)}


def tree(root, random, new_value=value):
    """Changes a part of nested lists and dicts, in place. Returns the new root."""
    top = [root]
    places = list(_places(top))
    parent, key = random.choice(places)
    old = parent[key]
    match random.randrange(10):
        case 0 if parent is not top:
            del parent[key]
        case 1 if isinstance(old, list):
            parent[key] = items(old, random)
        case 1 if isinstance(old, dict):
            old[word(random)] = new_value(random)
        case 2:
            other_parent, other_key = random.choice(places)
            parent[key] = copy.deepcopy(other_parent[other_key])
        case 3:
            parent[key] = random.choice([[old], {"content": old}, str(old)])
        case 4 | 5 | 6 if isinstance(old, int | float):
            parent[key] = random.choice(NUMBERS)
        case 4 | 5 | 6 if isinstance(old, str):
            parent[key] = random.choice([tokens, binary])(encoded(old), random).decode("latin1")
        case _:
            parent[key] = new_value(random)
    return top[0]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def json_tree(content, random):
    if random.random() < 0.9:
        return json.dumps(tree(json.loads(content), random)).encode()
    depth = random.choice([size(random), random.randrange(300, 1000)])
    opening, closing = random.choice([("[", "]"), ('{"a":', "}"), ('["list",', "]"), ("9", "9")])
    text = json.dumps(tree(json.loads(content), random, lambda _: _HOLE))
    return text.replace(f'"{_HOLE}"', f"{opening * depth}1{closing * depth}").encode()


def json_line(content, random):
    found = content.splitlines()
    at = random.randrange(len(found))
    found[at] = json_tree(found[at], random)
    return b"\n".join(found)


def yaml_tree(content, random):
    """JSON is YAML too. Aliases let a few lines stand for a vast or an endless tree."""
    root = yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if random.random() < 0.9:
        return json.dumps(tree(root, random)).encode()
    vast = "&n0 [a]"
    for level in range(1, 32):
        vast = f"&n{level} [{vast}, *n{level - 1}]"
    special = random.choice([vast, "&a [*a]", "*a", "!!set {a}", "{[a]: b}", '"\\UFFFFFFFF"'])
    return json.dumps(tree(root, random, lambda _: _HOLE)).replace(f'"{_HOLE}"', special).encode()


def xml_tree(content, random):
    root = ElementTree.fromstring(content)
    element = random.choice(list(root.iter()))
    match random.randrange(8):
        case 0 | 1 if len(element):
            element[:] = items(list(element), random)[:5000]
        case 2:
            element.tag = random.choice(list(root.iter())).tag
        case 3:
            element.text = _HOLE
        case 4 | 5 | 6 if element.attrib:
            element.set(random.choice(list(element.attrib)), word(random))
        case _:
            element.text = word(random)
    depth = size(random)
    special = random.choice(["<a>" * depth + "</a>" * depth, "&a;", "&#0;", "<![CDATA[1]]>"])
    prologue = random.choices(
        ["", '<?xml version="1.0" encoding="x"?>', '<!DOCTYPE a [<!ENTITY a "&a;">]>'], [18, 1, 1]
    )
    return encoded(prologue[0] + ElementTree.tostring(root, "unicode").replace(_HOLE, special))


TEXT = any_of(binary, binary, tokens, tokens, tokens, tokens, lines, cells, cells, reencoded)
JSON = any_of(TEXT, json_tree, json_tree, json_tree)
JSON_LINES = any_of(TEXT, json_line)
YAML = any_of(TEXT, yaml_tree)
XML = any_of(TEXT, xml_tree, xml_tree)

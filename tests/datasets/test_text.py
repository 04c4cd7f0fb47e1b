import base64
import codecs
import json
import random
from pathlib import Path

import pytest

from official.datasets import text
from official.errors import UserError

WITH_BOM = [f"{name} BOM" for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
WITHOUT_BOM = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252"]
ENCODINGS = WITH_BOM + WITHOUT_BOM

ENGLISH = [
    *("background", "road", "sky", "person", "car", "cat", "dog", "potted plant", "tv/monitor"),
    *("traffic_light", "T-shirt/top", "Column_Pole", "RBC", "Platelets", "n01440764", "0", "10"),
]
WESTERN = [
    *("café", "forêt", "bâtiment", "piéton", "œuf", "Straße", "Gebäude", "Fußgänger", "Tür"),
    *("vehículo", "señal", "árbol", "camión", "maçã", "ônibus", "città", "blåbær", "sjö"),
]
OTHER_SCRIPTS = [
    ["背景", "道路", "天空", "建筑", "猫", "狗"],
    ["ねこ", "犬", "自動車", "歩行者"],
    ["사람", "도로", "하늘"],
    ["дорога", "небо", "кошка", "фон"],
    ["pieszy", "łódź", "kůň", "ağaç"],
]


def encode(content, encoding):
    name, _, bom = encoding.partition(" ")
    return ("\ufeff" + content if bom else content).encode(name)


def read(content, encoding):
    Path("file").write_bytes(encode(content, encoding))
    return text.read_text(Path("file"))


def decode_as_0_2_did(content):
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def class_lists(vocabularies, count):
    """Lists of two to twelve names, in each form that the readers take."""
    rng = random.Random(0)
    for _ in range(count):
        vocabulary = rng.choice(vocabularies)
        names = rng.sample(vocabulary, rng.randint(2, min(len(vocabulary), 12)))
        colours = [",".join(str(rng.randrange(256)) for _ in "rgb") for _ in names]
        categories = [{"id": index, "name": name} for index, name in enumerate(names)]
        forms = [
            names,
            [f"{name}:{colour}::" for name, colour in zip(names, colours, strict=True)],
            ["name,r,g,b", *map(",".join, zip(names, colours, strict=True))],
            [json.dumps({"categories": categories}, ensure_ascii=False)],
        ]
        line_end = rng.choice(["\n", "\r\n"])
        yield line_end.join(rng.choice(forms)) + rng.choice(["", line_end])


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "content", ["", "\n", "a\n", "a\nb", "0\n1\n", "cat\r\ndog\r\n", "café\nthé\n", "[1]"]
)
def test_empty_and_very_short_files(content, encoding):
    try:
        assert read(content, encoding) == content
    except UserError:  # So few characters cannot show their byte order.
        assert len(content) < 5 and encoding.endswith(("-le", "-be"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_english_lists_read_as_in_0_2(encoding):
    for content in class_lists([ENGLISH], 300):
        assert read(content, encoding) == decode_as_0_2_did(encode(content, encoding)) == content


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lists_in_other_languages_read_as_in_0_2(encoding):
    vocabularies = [WESTERN, WESTERN + ENGLISH]
    if encoding != "cp1252":
        vocabularies += OTHER_SCRIPTS
    regressions = [
        content
        for content in class_lists(vocabularies, 1000)
        if decode_as_0_2_did(encode(content, encoding)) == content != read(content, encoding)
    ]
    assert not regressions


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("name,r,g,b\nфон,5,27,4\nкошка,117,146,108", "utf-8"),  # noqa: RUF001
        ("forêt\nété\nTür\n", "utf-8"),
        ("café\nœuf", "cp1252"),
        ("Straße", "cp1252"),
    ],
)
def test_short_lists_that_look_like_another_encoding(content, encoding):
    assert read(content, encoding) == content


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("length", [30, 301, 30_000])
def test_base64_and_run_lengths(encoding, length):
    rng = random.Random(length)
    encoded = base64.b64encode(rng.randbytes(length)).decode()
    counts = "".join(chr(rng.randrange(48, 112)) for _ in range(length))  # COCO's alphabet.
    segmentation = {"size": [480, 640], "counts": counts}
    coco = {"annotations": [{"id": 1, "segmentation": segmentation}], "name": "café"}
    labelme = {"version": "5.2.1", "imageData": encoded, "label": "café"}
    for content in (encoded, *(json.dumps(d, ensure_ascii=False) for d in (coco, labelme))):
        assert read(content, encoding) == content
        assert read(content + "\n", encoding) == content + "\n"


def test_an_encoding_that_the_text_names_is_not_believed():
    content = "# coding: cp1252\ncafé\n"
    assert read(content, "utf-8") == content


def test_bytes_in_no_known_encoding_are_refused():
    Path("classes.txt").write_bytes("道路\n空\n人、車\n".encode("shift_jis"))
    with pytest.raises(UserError, match=r"classes\.txt .* UTF-8, UTF-16, UTF-32 or Windows-1252"):
        text.read_lines(Path("classes.txt"))


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("café\n", "cp1252"),
        ("kočka\r\npes\r\n", "cp1250"),
        ("背景\n道路\n", "gbk"),
        ("фон", "cp1251"),
    ],
)
def test_a_file_that_is_not_unicode_is_named_with_the_code_page(content, encoding, caplog):
    assert read(content, "utf-8") == content
    assert not caplog.text
    assert read(content, encoding) == content.encode(encoding).decode("cp1252")
    assert "file is not Unicode, and is read as Windows-1252" in caplog.text

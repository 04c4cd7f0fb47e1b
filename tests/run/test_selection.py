"""Seeded properties of splitting and selecting, against sets and loops."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from official.datasets import duplicates, splits
from official.datasets.entries import Entries, text_column
from official.datasets.order import epoch_order
from official.run import manifest, selection
from official.run.manifest import Manifest
from official.run.selection import ChangedData, Origin

SEEDS = range(40)


def random_images(rng, pictures):
    """Each is (name, content, label, patient, picture). A picture may have several files."""
    images = []
    for picture in pictures:
        label = "abc"[picture % 3]
        patient = f"p{picture // 6}" if picture % 2 else ""
        versions = rng.choice(
            [
                [(f"{picture}.jpg", 0)],
                [(f"{picture}.jpg", 0)],
                [(f"{picture}.jpg", 0), (f"{picture}.tif", 1)],
                [(f"{picture}.jpg", 0), (f"{picture} (1).jpg", 0)],
                [(f"{picture}_jpg.rf.{n}a.jpg", n) for n in range(3)],
            ]
        )
        images += [
            (f"{label}/{name}", 10 * picture + n + 1, label, patient, picture)
            for name, n in versions
        ]
    rng.shuffle(images)
    return images


def found_in(images):
    names, hashes, labels, patients, _ = zip(*images, strict=True)
    entries = Entries.of("files", names, np.array(hashes, np.uint64), labels)
    entries = dataclasses.replace(entries, groups=text_column(patients))
    strata = np.unique(labels, return_inverse=True)[1]
    held_out, _ = splits.at_random(strata, 0.2, duplicates.clusters(entries))
    sides = manifest.split_column("train", len(images))
    sides[held_out] = "held_out"
    return Manifest(entries, sides)


def new_run(images, origin=None):
    return selection.for_new_run(found_in(images), np.zeros(len(images), bool), origin)


def subjects(images, rows):
    return {images[row][3] or images[row][4] for row in rows}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_picture_or_patient_is_on_both_sides_and_none_is_lost(seed):
    images = random_images(random.Random(seed), range(60))
    selected = new_run(images)
    assert not subjects(images, selected.train) & subjects(images, selected.eval)
    assert sorted([*selected.train, *selected.eval]) == list(range(len(images)))
    assert len(selected.eval) == pytest.approx(0.2 * len(images), rel=0.4)
    assert {images[row][2] for row in selected.train} == set("abc")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_line_of_runs_on_growing_data_never_scores_what_any_has_trained_on(seed):
    rng = random.Random(seed)
    images, origin = [], None
    trained, held_out = set(), set()
    for start in (0, 30, 60):
        images = rng.sample(images, len(images) * 9 // 10) + random_images(
            rng, range(start, start + 30)
        )
        selected = new_run(images, origin)
        trained |= subjects(images, selected.train)
        assert not trained & subjects(images, selected.eval)
        assert not held_out & {images[row][0] for row in selected.train}
        held_out = {images[row][0] for row in selected.eval}

        origin = Origin(selected.manifest, "run", is_same_folder=rng.random() < 0.5)
        more = images + random_images(rng, range(900, 905))
        rng.shuffle(more)
        scored = selection.for_evaluation(found_in(more), origin, is_unsplit=True)
        assert {more[row][0] for row in scored.eval} == held_out


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resume_gives_the_same_contents_in_the_same_order_or_refuses(seed, tmp_path):
    rng = random.Random(seed)
    images = random_images(rng, range(30))
    first = new_run(images)
    first.manifest.write(tmp_path)
    stored = manifest.read(tmp_path)
    assert stored.equals(first.manifest)

    moved = rng.sample([(f"new/{name}", *rest) for name, *rest in images], len(images))
    none_bad = np.zeros(len(moved), bool)
    resumed = selection.for_resuming(found_in(moved), none_bad, stored)
    for before, after in ((first.train, resumed.train), (first.eval, resumed.eval)):
        order = list if before is first.train else sorted
        assert order(moved[row][1] for row in after) == order(images[row][1] for row in before)

    row = rng.choice(first.train)
    name, _, *rest = images[row]
    images[row] = (name, 10**9, *rest)
    with pytest.raises(ChangedData) as refusal:
        selection.for_resuming(found_in(images), none_bad, stored)
    assert f"changed: 1 has other content ({name})." in str(refusal.value)


@pytest.mark.parametrize("seed", SEEDS)
def test_without_duplicates_each_class_gives_those_that_come_first_in_the_order(seed):
    rng = random.Random(seed)
    labels = np.array([rng.randrange(4) for _ in range(rng.randrange(1, 60))])
    fraction = rng.choice([0.1, 0.2, 0.5])
    for method, order in (
        (splits.at_random, epoch_order(0, 0, len(labels))),
        (splits.last, range(len(labels))[::-1]),
    ):
        expected = []
        for label in set(labels):
            members = [index for index in order if labels[index] == label]
            expected += members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]
        assert method(labels, fraction)[0].tolist() == sorted(expected)


def test_one_large_group_is_not_held_out_in_place_of_small_ones():
    for sizes in itertools.permutations([80, 10, 10]):
        clusters = np.repeat(range(3), sizes)
        assert len(splits.last(np.zeros(100, int), 0.1, clusters)[0]) == 10


def test_a_blank_slice_that_all_patients_have_does_not_join_them():
    images = [(f"{n}.png", 1 if n % 5 == 0 else n + 2, "a", f"p{n // 5}", n) for n in range(50)]
    selected = new_run(images)
    assert len(subjects(images, selected.eval)) == 2
    assert len(selected.train) == 8 * 4  # Their blank slices are left out.

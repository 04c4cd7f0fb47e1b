"""Finds images that must not be on both sides of a split.

Two are duplicates if they have the same content, are versions of one picture, or are in one
group. The versions of a picture differ only in their format, as a.jpg and a.tif do, or in what
Roboflow appends to the name of each augmented copy, as in a_jpg.rf.5f2c.jpg.
"""

import re

import numpy as np
import scipy

from official.datasets import folders, hashing, split_names
from official.datasets.entries import Entries

NONE = -1

_ROBOFLOW_MARK = ".rf."
_SUFFIX_BEFORE_PAGE = re.compile(r"\.\w+(?= \(page \d+\)$)")
_NO_KEY = hashing.UNKNOWN


def find(entries: Entries, others: Entries, by_name: bool = True) -> np.ndarray:
    """Returns int [entries]: the index of a duplicate of each in `others`, or `NONE`.

    Args:
        entries: Any examples. Only images have duplicates.
        others: Likewise.
        by_name: Whether names and groups count. They mean nothing between two data sets.
    """
    found = np.full(len(entries), NONE)
    if not (entries.are_images and others.are_images and len(entries) and len(others)):
        return found
    key_pairs = [(entries.hashes, others.hashes)]
    if by_name:
        key_pairs += [(keys(entries), keys(others)) for keys in (_picture_keys, _group_keys)]
    for keys, other_keys in reversed(key_pairs):  # A copy is the clearest one to name.
        distinct, firsts = np.unique(other_keys, return_index=True)
        places = np.searchsorted(distinct, keys) % len(distinct)
        is_found = (distinct[places] == keys) & (keys != _NO_KEY)
        found[is_found] = firsts[places[is_found]]
    return found


def clusters(entries: Entries) -> np.ndarray:
    """Returns int [entries]: one number for all that are duplicates, directly or through others."""
    ids = np.arange(len(entries))
    if not entries.are_images:
        return ids
    group_keys = _group_keys(entries)
    # A blank slice that every patient has must not make them all one cluster.
    content_keys = np.where(group_keys == _NO_KEY, entries.hashes, _NO_KEY)
    partners = []
    for keys in (content_keys, _picture_keys(entries), group_keys):
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        partners.append(np.where(keys == _NO_KEY, ids, firsts[inverse]))
    edges = np.tile(ids, len(partners)), np.concatenate(partners)
    graph = scipy.sparse.coo_array((np.ones(len(edges[0]), bool), edges), (len(ids), len(ids)))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _picture_keys(entries: Entries) -> np.ndarray:
    if entries.kind != "files":
        return np.full(len(entries), _NO_KEY)
    return np.fromiter(map(hash, map(_picture, entries.names)), np.int64)


def _group_keys(entries: Entries) -> np.ndarray:
    return np.fromiter((hash(group) if group else _NO_KEY for group in entries.groups), np.int64)


def _picture(path: str) -> str:
    """What the paths of all versions of a picture have in common."""
    if _ROBOFLOW_MARK in path:
        # Its versions may lie in the folders of different splits.
        *parents, name = path.rpartition(_ROBOFLOW_MARK)[0].split("/")
        return "/".join([*(parent for parent in parents if not split_names.is_split(parent)), name])
    if path.endswith(")"):  # The slices of a stack are different pictures.
        return _SUFFIX_BEFORE_PAGE.sub("", path)
    stem, _, suffix = path.rpartition(".")
    return stem if f".{suffix.lower()}" in folders.IMAGE_SUFFIXES else path

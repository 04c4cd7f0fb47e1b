"""A run's first lines: what was read from the data, and what was left out."""

from collections.abc import Iterator, Sequence

from official.command.data.loading import LoadedData
from official.run import scores

_CLASSES_NAMED = 8


def describe(loaded: LoadedData) -> str:
    data = loaded.data
    sources = {"train": data.train, "evaluate": data.eval}
    if data.test:
        sources["test at the end"] = data.test
    counts = ", ".join(f"{len(source):,} to {use}" for use, source in sources.items() if source)
    lines = ["; ".join(filter(None, [f"Data: {data.description}", data.how_split, counts]))]
    if data.account:
        lines.append(f"Read as: {data.account.describe_taken()}")
        if names := data.facts.get("class_names"):
            lines.append(f"Classes: {some_classes(names)}")
        if unused := data.account.describe_unused():
            lines.append(f"Not used: {unused}")
    return "\n".join([*lines, *_lines_on_duplicates(loaded)])


def _lines_on_duplicates(loaded: LoadedData) -> Iterator[str]:
    groups, choice = loaded.data.groups, loaded.choice
    if groups and groups.by_image:
        yield f"Kept together: the images of each {groups.title} in {groups.tables[0].name}"
    left_out = [
        ("Left out of training", choice.not_trained, "evaluated"),
        ("Left out of the evaluation", choice.not_scored, "trained on"),
    ]
    for title, pairs, use in left_out:
        if pairs:
            name, duplicate = pairs[0]
            example = name if name == duplicate else f"{name}, as {duplicate}"
            yield f"{title}: {len(pairs):,} that {_are(len(pairs))} also {use} ({example})"
    if choice.added:
        yield f"Not evaluated: {choice.added:,} that the run did not have when it was split"
    if loaded.data.eval and (caveat := scores.caveat(choice.trained_on_eval, False)):
        yield f"Scores: {caveat}"


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def some_classes(names: Sequence[str]) -> str:
    more = len(names) - _CLASSES_NAMED
    return ", ".join(map(str, names[:_CLASSES_NAMED])) + (f" and {more:,} more" if more > 0 else "")

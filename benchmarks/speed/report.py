"""Results as Markdown tables."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from . import projection
from .cases import OURS, Case
from .results import Results

Row = Sequence[str]


def markdown(results: Results) -> str:
    machine = results.machine
    hardware = [f"{machine['cores']} cores of {machine['cpu']}", *machine["vectors"][-1:]]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    head = (
        f"# Training speed\n\n{', '.join([*hardware, *machine['gpus']])}; {machine['date']}. "
        f"{versions}.\n\nEach turn is timed for at least {results.seconds:g} s. A bare `import "
        f"tensorflow` takes {statistics.median(results.import_seconds):.1f} s. A ratio with "
        "brackets is the median over the rounds that two cases shared, with its quartiles."
    )
    sections = {
        "Examples a second": _speeds(results),
        "Where a step's time goes": _shares(results),
        "Scaling efficiency": _scaling(results),
        "Projection, not measured: weak-scaling efficiency": _projection(results),
    }
    tables = {title: list(rows) for title, rows in sections.items()}
    shown = [f"## {title}\n\n{table(rows)}" for title, rows in tables.items() if len(rows) > 1]
    return "\n\n".join([head, *shown]) + "\n"


def comparison(before: Results, after: Results) -> str:
    """A change counts only if the two sets of turns do not overlap."""
    rows = [["case", "before", "after", "ratio", "change"]]
    for case in dict.fromkeys([*before.trials, *after.trials]):
        old, new = before.values(case), after.values(case)
        verdict = "in one file only"
        if old and new:
            verdict = "faster" if min(new) > max(old) else "slower" if max(new) < min(old) else ""
            verdict = verdict if min(len(old), len(new)) > 1 else "too few turns"
        medians = before.median(case), after.median(case)
        rows.append([str(case), *map(_number, medians), _ratio(*medians[::-1]), verdict])
    unlike = [k for k, value in before.machine.items() if k != "date" and after.machine[k] != value]
    return table(rows) + (f"\n\nThe two runs differ in: {', '.join(unlike)}." if unlike else "")


def table(rows: Sequence[Row]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )


def plain(case: Case) -> Case:
    """Our trainer in the same layout, on synthetic data with no further flag."""
    return dataclasses.replace(case, trainer=OURS, variant="", data_dir="", flags="")


def _speeds(results: Results) -> Iterator[Row]:
    yield ["case", "median", "range", "plain samestep ÷ this", "first step, s", "peak host MB"]
    for case in results.trials:
        values, is_compared = results.values(case), case.variant not in ("alone", "weak")
        ratios = results.ratios(plain(case), case) if is_compared and case != plain(case) else []
        yield [
            str(case),
            _number(results.median(case)),
            f"{_number(min(values))} to {_number(max(values))}",
            _with_quartiles(ratios, ".2f"),
            f"{results.median(case, 'first_step_seconds'):.1f}",
            _number(max(results.values(case, "peak_megabytes"))),
        ]


def _shares(results: Results) -> Iterator[Row]:
    yield ["case", "step, ms", "input", "compute", "communication", "MB sent", "MB grown"]
    for case in results.trials:
        if case.trainer == OURS and case.variant in ("", "real files"):
            step, waits, talks, sent = (
                results.median(case, figure) or 0.0
                for figure in (
                    "step_seconds",
                    "input_seconds",
                    "communication_seconds",
                    "bytes_sent",
                )
            )
            last = results.trials[case][-1]
            grown = f"{last['megabytes_grown']:.0f}"
            grown += f" in {last['steps']:,.0f} steps" if "steps" in last else ""
            shares = (f"{part / step:.0%}" for part in (waits, step - waits - talks, talks))
            yield [str(case), _number(1000 * step), *shares, f"{sent / 2**20:.1f}", grown]


def _scaling(results: Results) -> Iterator[Row]:
    yield ["case", "strong: one global batch", "weak: that batch each"]
    for case in results.trials:
        if case == plain(case) and case.alone in results.trials:
            both = case, dataclasses.replace(case, variant="weak")
            shares = ([r / case.replicas for r in results.ratios(c, case.alone)] for c in both)
            yield [str(case), *(_with_quartiles(share, ".0%") for share in shares)]


def _projection(results: Results) -> Iterator[Row]:
    yield ["case", "fitted network", *(f"{count} workers" for count in projection.WORKERS)]
    for strategy in ("multi_worker_mirrored", "horovod"):
        observed = {
            case: tuple(
                results.median(case, figure) or 0.0
                for figure in ("bytes_sent", "communication_seconds", "step_seconds")
            )
            for case in results.trials
            if case.strategy == strategy and _crosses_a_network(case)
        }
        network = projection.fit([(c.replicas, v[0], v[1]) for c, v in observed.items()])
        if network is None:
            continue
        for case, (size, talks, step) in observed.items():
            compute = step - talks
            yield [
                f"{case.workload} / {strategy}, {case.batch_size // case.replicas} examples each",
                f"{1000 * network.latency:.2f} ms a round, "
                f"{network.seconds_per_byte * 2**20 * 1000:.2f} ms a MB",
                *(
                    f"{compute / (compute + network.seconds(count, size)):.0%}"
                    for count in projection.WORKERS
                ),
            ]


def _crosses_a_network(case: Case) -> bool:
    """Multi-workers on a CPU share memory by default, which says nothing of a cluster."""
    shares_memory = case.strategy == "multi_worker_mirrored" and not case.on_gpu
    flags = "--all_reduce_alg ring" if shares_memory else ""
    return case == dataclasses.replace(plain(case), flags=flags)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _with_quartiles(values: Sequence[float], style: str) -> str:
    if len(values) < 4:
        return format(statistics.median(values), style) if values else ""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:{style}} ({low:{style}} to {high:{style}})"


def _ratio(first: float | None, second: float | None) -> str:
    return f"{first / second:.2f}" if first and second else ""

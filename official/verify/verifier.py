"""The runs that make a verification, and the table that reports them."""

import dataclasses
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from official.arithmetic import ceil_div, round_up
from official.errors import UserError

from . import compare, runs, trials
from .compare import COLUMNS, Difference
from .runs import Run

_INTER_OP_THREADS = (1, 8)  # With one, ops run in a fixed order. With many, timing decides.
_TIMING = (
    "The result depends on the order in which ops run. Look for a Python function with state, an "
    "op that draws without the example's key, or tf.add_n in a part that was loaded as a graph."
)


class Verifier:
    """Compares runs of `python -m module` with one on a single device, a printed row each."""

    def __init__(self, module: str, flags: Sequence[str], steps: int, scratch: Path) -> None:
        self._module, self._flags, self._steps = module, list(flags), steps
        self._folders = (scratch / str(number) for number in itertools.count())
        self.findings: list[str] = []
        self._by_threads: dict[int, Run] = {}
        self._reference = self._run_reference()
        if self._reference.num_micro_batches < 2:  # All replicas but one would be idle.
            third_of_batch = ceil_div(len(self._reference.steps[1]["examples"]), 3)
            size = round_up(third_of_batch, self._reference.header["group_size"])
            self._flags += ["--micro_batch_size", str(size)]
            self._reference = self._run_reference()
        if self._reference.num_micro_batches < 2:
            raise UserError(
                "A batch is one micro-batch, so none is shared.", advice="Raise --batch_size."
            )

    def verify(self, layouts: Mapping[str, Sequence[str]]) -> None:
        reference, header = self._reference, self._reference.header
        print(
            f"{self._module}: {len(reference.steps)} steps of {header['batch_size']} examples in "
            f"micro-batches of {header['micro_batch_size']}, against one device\n"
        )
        _print_row("layout", ["examples", "loss", "metrics", "bits", "after a resume"])
        if header.get("micro_batch_is_fixed"):
            _print_row("other micro-batches", ["not tried: their size is part of the recipe"])
        else:
            self._verify_other_micro_batches(2 * header["micro_batch_size"])
        for name, flags in layouts.items():
            whole = self._run_again(flags)
            cells = self._judge(name, whole, compare.exactly(reference, whole))
            half = self._steps // 2
            resumed = self._run(flags, after=half)
            differences = compare.exactly(reference, resumed, after=half)
            later = self._judge(f"{name}, resumed", resumed, differences)
            cells.append(next((cell for cell in later if cell != "same"), "same"))
            shutil.rmtree(resumed.folder)
            _print_row(name, cells)
            shutil.rmtree(whole.folder, ignore_errors=True)

    def _run_again(self, flags: Sequence[str]) -> Run:
        """On one device, a run with other threads, which is due anyway, serves if it agrees."""
        if flags == trials.ONE_DEVICE:
            run = self._with_threads(_INTER_OP_THREADS[0])
            if not (run.status or compare.exactly(self._reference, run)):
                return run
        return self._run(flags)

    def _with_threads(self, count: int) -> Run:
        if count not in self._by_threads:
            self._by_threads[count] = self._run([], threads=count)
        return self._by_threads[count]

    def verify_threads(self) -> None:
        """Adds the row that repeats the run on one device with other counts of inter-op threads."""
        cells = ["same"] * len(COLUMNS)
        for threads in _INTER_OP_THREADS:
            run = self._with_threads(threads)
            differences = compare.exactly(self._reference, run)
            if not self.findings:  # Else the cause that is already found explains this too.
                differences = [dataclasses.replace(d, cause=_TIMING) for d in differences]
            judged = self._judge(f"inter-op threads {threads}", run, differences)
            cells = [new if old == "same" else old for old, new in zip(cells, judged, strict=True)]
            shutil.rmtree(run.folder, ignore_errors=True)
        _print_row(f"inter-op threads {' and '.join(map(str, _INTER_OP_THREADS))}", cells)

    def verify_ops(self) -> None:
        """Names the ops that are not known to be portable. With --portable, that is a finding."""
        unknown, replaced = (", ".join(self._reference.ops(key)) for key in ("unknown", "replaced"))
        sentence = f"These ops are not known to be portable: {unknown}."
        if unknown and self._reference.header.get("portable"):
            self.findings.append(sentence)
        elif unknown:
            print(f"\n{sentence} That matters only for --portable.")
        elif replaced:
            print(f"\nEvery op is known to be portable, but for {replaced}.")
            print("--portable replaces those where they come from tf.math. Give it to make sure.")
        else:
            print("\nEvery op is known to be portable.")

    def _verify_other_micro_batches(self, size: int) -> None:
        """`--deterministic` fixes the micro-batches, which hides a fault that depends on them."""
        name = f"micro-batches of {size}"
        run = self._run(["--micro_batch_size", str(size), "--max_train_steps", "1"])
        differences = compare.up_to_rounding(self._reference, run)
        if (
            self._reference.evaluation
            and self._reference.header.get("has_modes", True)
            and not run.status
        ):
            last = max(self._reference.steps)
            run = self._run(["--micro_batch_size", str(size), "--mode", "eval"], after=last)
            differences += compare.evaluations(self._reference, run)
        examples, *others = self._judge(name, run, differences)
        _print_row(name, [examples, *(cell.replace("same", "close") for cell in others)])

    def _judge(self, name: str, run: Run, differences: Sequence[Difference]) -> list[str]:
        """Notes the first difference, and returns a cell for each column."""
        columns = {difference.column for difference in differences}
        if differences:
            first = differences[0]
            variable = [d.where for d in differences[1:] if d.column == "weights"]
            where = "; then at ".join(dict.fromkeys([first.where, *variable]))
            self._note(f"{name}: differs first at {where}.", [first.cause])
        elif run.status:
            self._note(f"{name}: failed with status {run.status}.\n{run.error}", [])
        return ["DIFFERS" if c in columns else "FAILED" if run.status else "same" for c in COLUMNS]

    def _note(self, finding: str, causes: Sequence[str]) -> None:
        self.findings.append("\n  Likely cause: ".join([finding, *causes]))

    def _run_reference(self) -> Run:
        every = ["--checkpoint_every_steps", str(self._steps // 2)]
        run = self._run([*every, "--keep_checkpoints", str(self._steps)])
        if run.status:
            raise UserError(f"{self._module} fails on one device:\n{run.error}")
        if len(run.steps) <= self._steps // 2:
            raise UserError(
                f"{self._module} took {len(run.steps)} steps, not {self._steps}. It must start "
                "with `cli.main` or `api.main`, or call `api.fit`, and train for long enough."
            )
        return run

    def _run(self, flags: Sequence[str], after: int = 0, threads: int | None = None) -> Run:
        folder = next(self._folders)
        if after:
            runs.rewind(self._reference, after, folder)
        steps = ["--max_train_steps", str(self._steps)]
        return runs.run(self._module, [*self._flags, *steps, *flags], folder, threads)


def _print_row(name: str, cells: Sequence[str]) -> None:
    print(f"{name:<28}" + "".join(f"{cell:<10}" for cell in cells).rstrip(), flush=True)

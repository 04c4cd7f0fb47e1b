"""The quick part. `python -m tests.fuzz` goes on from the same inputs to 100,000 a parser."""

import contextlib
import itertools

import pytest

from official.errors import UserError
from tests.fuzz import harness
from tests.fuzz.harness import File, Sample
from tests.fuzz.parsers import PARSERS

INPUTS = 400


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PARSERS)
def test_a_mutant_gives_a_result_or_a_user_error(name):
    report = harness.run(name, PARSERS[name](), range(INPUTS))
    if report.faults:
        number, error, details = report.faults[0]
        replay = f"python -m tests.fuzz --parser {name} --first {number} --inputs 1"
        pytest.fail(f"{error}. To repeat it: {replay}\n{details}", pytrace=False)
    assert report.results + report.user_errors == INPUTS
    assert min(report.results, report.user_errors) > INPUTS / 20


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PARSERS)
def test_an_input_follows_from_its_seed_and_number(name):
    def mutants(numbers, seed):
        samples = PARSERS[name]()
        return {number: harness.mutant(name, samples, number, seed) for number in numbers}

    assert mutants(range(20), seed=0) == mutants(reversed(range(20)), seed=0)
    assert mutants(range(20), seed=0) != mutants(range(20), seed=1)


def raises():
    raise KeyError


def hangs():
    for _ in itertools.repeat(None, 10**9):  # It ends, should the cap be broken.
        with contextlib.suppress(Exception):
            pass


def allocates():
    bytearray(2 * harness.BYTES)


def allocates_and_blames_the_file():
    try:
        allocates()
    except MemoryError:
        raise UserError("It is damaged.") from None


@pytest.mark.parametrize(
    ("misbehave", "error"),
    [
        (raises, "KeyError"),
        (hangs, "OutOfTime"),
        (allocates, "MemoryError"),
        (allocates_and_blames_the_file, "MemoryError"),
    ],
)
def test_a_parser_that_misbehaves_is_reported(misbehave, error):
    def read(folder):
        if (folder / "file").read_bytes() != b"whole":
            misbehave()

    sample = Sample(read, {"file": File(b"whole", lambda *_: b"damaged")})
    report = harness.run("bad", [sample], [7], seconds=0.2 if misbehave is hangs else 10)
    [fault] = report.faults
    assert (fault.number, fault.error.split()[0]) == (7, error)
    assert report.results == report.user_errors == 0

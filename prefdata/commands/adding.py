"""`--add NAME`: write an input back with its text, and a scorer's scores beside it."""

from prefdata.audit.account import counts_text
from prefdata.engine.executors import Resources
from prefdata.exports.text_files import write_text_files
from prefdata.pipeline import Pairs, plan_of, with_scorer
from prefdata.reading.first_pair import reading_lines
from prefdata.steps.score import Scorer
from prefdata.support.terminal import progress_display


def scored_as_given(pairs: Pairs, scorer: Scorer, name: str) -> Pairs:
    """Candidates stay unpaired, unless the settings say how to pair them."""
    plan = plan_of(with_scorer(pairs, scorer, name))
    is_unpaired = not (plan.options.pairing or plan.options.pairs_later)
    return Pairs(plan.reading(lists_candidates=is_unpaired))


def write_scored(pairs: Pairs, out: str, overwrite: bool, reads: list[str | None]) -> str:
    """Returns the account."""
    with progress_display() as progress:
        plan, resources = plan_of(pairs).with_reads(*reads), Resources(progress=progress)
        (result,) = write_text_files(plan, None, out, overwrite, resources)
    return "\n".join([*reading_lines(result.inputs), "", counts_text(result.counts, out)])

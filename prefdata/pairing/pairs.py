"""Make pairs of one bucket's candidates, and account for the rows that they came from."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from prefdata.layouts.options import MAX_RESPONSES
from prefdata.layouts.prompts import divided_into_trajectories
from prefdata.layouts.scored import BLANK_LEFT_OUT, TOO_MANY
from prefdata.pairing.candidates import Candidates, Rule
from prefdata.pairing.choices import places_in_runs, run_lengths
from prefdata.reading.pairs import count_leans
from prefdata.reasons import EVENED
from prefdata.steps.user_measures import with_measure
from prefdata.support.spans import Ints, nest, numbers, one_array
from prefdata.support.tally import FILE, LINE, ROW, Tally
from prefdata.table.conversation import SCORED_AMONG
from prefdata.table.measures import gaps_of, paired_columns, with_word_counts
from prefdata.table.schema import (
    CANDIDATE_IN,
    CONVERSATION_COLUMNS,
    ORDER,
    PAIR_KEY,
    PAIRS_OF_ROW,
    SCORE_LEAD,
    Messages,
    messages_column,
    with_column,
    with_identity,
    with_response,
)


def paired(table: pa.Table, tally: Tally, rule: Rule, most_bytes: int) -> Iterator[pa.Table]:
    """At least one table. `tally` counts rows of the input, as reading does."""
    found, own = Candidates(table, rule), columns_of_replies(table)
    reasons = {
        "bad_row": found.sizes > MAX_RESPONSES,
        "fewer_than_two_ranked_responses": found.sizes < 2,
    }
    wins, losses = np.zeros((2, len(table)), np.int64)
    at_once = max(1, most_bytes * len(table) // max(1, 2 * table.nbytes))
    for part in found.replies.in_parts():
        picks, lost = rule.picks(found.replies.take(part))
        for reason, groups in lost.items():
            reasons[reason] = reasons.get(reason, False) | np.isin(found.groups, groups)
        picks = picks.take(np.lexsort((picks.worse, picks.margin, picks.better)))
        better, worse = found.rows[part][picks.better], found.rows[part][picks.worse]
        np.add.at(wins, better, 1)
        np.add.at(losses, worse, 1)
        order = numbers(table[ORDER])[better] + places_in_runs(run_lengths(better))
        _, row, counts = np.unique(
            numbers(table[CANDIDATE_IN])[better], return_inverse=True, return_counts=True
        )
        tally.count("changed", BLANK_LEFT_OUT, found.had_a_blank[better].sum())
        for start in range(0, max(1, len(better)), at_once):
            some = slice(start, start + at_once)
            pairs = _joined(table, better[some], worse[some], own, found, rule, tally)
            pairs = with_column(pairs, PAIRS_OF_ROW, counts[row][some].astype(np.int32))
            yield with_column(pairs, ORDER, order[some])
    firsts = np.unique(found.groups, return_index=True)[1]
    tally.count("figures", "with_three_replies", (found.sizes[firsts] > 2).sum())
    _account(table, tally, wins, losses, reasons)


def columns_of_replies(table: pa.Table) -> list[str]:
    """The names of which a candidate has a value of its own."""
    return [n for n in paired_columns(table) if table[f"rejected_{n}"].null_count == len(table)]


def _joined(
    table: pa.Table,
    better: Ints,
    worse: Ints,
    own: list[str],
    found: Candidates,
    rule: Rule,
    tally: Tally,
) -> pa.Table:
    pairs, losers = table.take(better).drop_columns(CANDIDATE_IN), table.take(worse)
    pairs = with_response(pairs, "rejected", losers, "chosen")
    for name in own:
        pairs = with_column(pairs, f"rejected_{name}", losers[f"chosen_{name}"])
    pairs = with_column(pairs, SCORE_LEAD, np.full(len(pairs), np.nan))
    if rule.by not in ((), ("score",)):
        deciding = (found.scores[[better, worse]] / rule.scales).mean(axis=2)
        pairs = with_measure(pairs, Tally(""), "score", deciding)
    if rule.options.responses == "trajectory":
        pairs = with_word_counts(_with_shared_turns_in_the_prompt(pairs), rule.options.word_counter)
    count_leans(pairs, tally)
    for name, gaps in gaps_of(pairs, rule.on).items():
        for way, count in (("more", (gaps > 0).sum()), ("fewer", (gaps < 0).sum())):
            tally.count("figures", f"{EVENED}{way}/{name}", count)
    return with_identity(pairs)


def _with_shared_turns_in_the_prompt(pairs: pa.Table) -> pa.Table:
    prompts, *sides = (Messages(pairs[name]).to_python() for name in CONVERSATION_COLUMNS)
    rows = [divided_into_trajectories((), *both) for both in zip(*sides, strict=True)]
    parts = [
        (prompt + shared, *rest) for prompt, (shared, *rest) in zip(prompts, rows, strict=True)
    ]
    for number, name in enumerate(CONVERSATION_COLUMNS):
        pairs = with_column(pairs, name, messages_column([each[number] for each in parts]))
    return pairs


def _account(
    table: pa.Table, tally: Tally, wins: Ints, losses: Ints, reasons: dict[str, Ints]
) -> None:
    """A pair belongs to the row of its chosen reply."""
    _, firsts, rows = np.unique(
        numbers(table[CANDIDATE_IN]), return_index=True, return_inverse=True
    )
    wins, losses = np.bincount(rows, wins), np.bincount(rows, losses)
    tally.rows_in += len(firsts)
    tally.rows_out += int(wins.sum())
    tally.count("added", "further_pairs_of_a_row", (wins - 1).clip(0).sum())
    tally.count("set_aside", "part_of_another_rows_pair", ((wins == 0) & (losses > 0)).sum())
    is_unused = wins + losses == 0
    unused = {reason: marked[firsts] & is_unused for reason, marked in reasons.items()}
    details = [TOO_MANY if each else None for each in reasons["bad_row"][firsts].tolist()]
    order = np.lexsort((numbers(table[ORDER]), rows))
    replies = Messages(table["chosen"].take(order[is_unused[rows[order]]]))
    sizes = np.bincount(rows, Messages(table["chosen"]).sizes).astype(np.int64) * is_unused
    of_rows = table.select([FILE, LINE, ROW, "prompt"]).take(firsts)
    of_rows = of_rows.append_column("chosen", nest(replies.flat, sizes))  # All of a row's replies.
    tally.record_all(of_rows, unused | {"not_in_a_ranked_pair": is_unused}, details)


def as_rows(table: pa.Table, tally: Tally) -> pa.Table:
    """Candidates that stay unpaired, each with its own columns under their plain names."""
    names = {f"chosen_{name}": name for name in columns_of_replies(table)}
    tally.rows_in += (rows := len(np.unique(one_array(table[CANDIDATE_IN]))))
    tally.rows_out += len(table)
    tally.count("added", "further_replies_of_a_row", len(table) - rows)
    tally.count("figures", "left_unpaired", len(table))
    gone = [
        "score",
        SCORED_AMONG,
        *names.values(),
        *(f"rejected_{name}" for name in names.values()),
    ]
    table = table.select([n for n in table.column_names if n not in gone]).rename_columns(names)
    groups = (xxh3_64_hexdigest(key.encode()) for key in table[PAIR_KEY].to_pylist())
    table = with_column(table, SCORED_AMONG, pa.array(groups, pa.string()))
    labels = pa.array(numbers(table[SCORE_LEAD]), from_pandas=True)
    return with_column(table, "score", labels) if labels.null_count < len(labels) else table

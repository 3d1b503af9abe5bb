"""`prefdata-train generate`: from prompts to a file of generations."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from prefdata.formats.results import claim_results, for_alpaca_eval, results_table, write_results
from prefdata.formats.sets import PROMPT_SETS
from prefdata.support.storage import digest
from prefdata.tokens.rows import Ids, Skip, extras_of
from prefdata.tokens.template import ARGUMENTS
from prefdata_train.forward.scorer import require_embedding
from prefdata_train.inference import loading
from prefdata_train.inference.inputs import Outcome, Row, SetRows, account_for
from prefdata_train.inference.journal import open_journal, unsaved_journal
from prefdata_train.inference.sampling import Sampler
from prefdata_train.inference.settings import GenerateSettings, Loaded
from prefdata_train.inference.sources import as_set, prompts_in
from prefdata_train.memory import naming_a_lack_of_memory
from prefdata_train.metrics import ProgressLog
from prefdata_train.model import checksum, model_fingerprint

logger = logging.getLogger(__name__)

_CARRIED = ("key", "id", "prompt_id", "set", "direction", "word_limit", "word_counter", "tools")
_IDENTITY = ("max_new_tokens", "max_length", "temperature", "top_p", "seed", "template_date")


@naming_a_lack_of_memory("a lower --batch-size, or --precision bf16")
def generate(settings: GenerateSettings, sources: Sequence[Any], loaded: Loaded) -> Outcome:
    target = settings.out and claim_results(settings.out, settings.overwrite, settings.reads)
    sets = [as_set(source) or prompts_in(source) for source in sources]
    rows = list(SetRows(sets, settings.set, lambda name: name in PROMPT_SETS))
    tokenizer = loading.load_tokenizer(settings.model, settings, loaded.tokenizer)
    encoder = loading.encoder_of(tokenizer, settings)
    model = loading.load_trained(
        settings.model, settings, tokenizer, reward=False, loaded=loaded.model
    )
    longest = loading.longest_sequence(model, settings.max_length)

    prompts, skipped = dict[str, Ids](), dict[str, str]()
    for row in rows:
        try:
            ids = encoder.asking(row["prompt"], extras_of(row))
            if len(ids) >= longest:
                raise Skip("too_long")
            prompts[row["key"]] = ids
        except Skip as reason:
            skipped[row["key"]] = str(reason)
    account = account_for(Counter(skipped.values()), len(rows))

    require_embedding(model.config.get_text_config(), max(map(max, prompts.values())), "A prompt")

    def identity(stored: Row) -> Row:
        if loaded.model is None:
            fingerprint = model_fingerprint(model, stored.get("model"))
        else:
            fingerprint = digest(checksum(model.state_dict()))
        template = encoder.template
        is_own = not (settings.chat_template or template.is_verbatim)
        inputs: Row = {
            "model": fingerprint,
            "template": digest(tokenizer.chat_template if is_own else template.text),
        }
        inputs[ARGUMENTS] = template.terms()[ARGUMENTS] or None
        return {name: getattr(settings, name) for name in _IDENTITY} | inputs

    sampler = Sampler(model, encoder, settings)
    with open_journal(settings.out, identity) if target else unsaved_journal() as journal:
        batches = _batches(prompts, longest, settings)
        left = [(batch, most) for batch, most in batches if batch.keys() - journal.replies.keys()]
        if len(left) < len(batches):
            logger.info("Resuming after %d replies.", len(journal.replies))
        progress = ProgressLog("Generating", len(batches), True, len(batches) - len(left))
        for batch, most_tokens in left:
            journal.add(sampler.replies(batch, most_tokens))
            progress.advance()
        results = [
            _result(row, journal.replies.get(row["key"], {}), skipped.get(row["key"]), settings)
            for row in rows
        ]
        table = results_table("generations", results)
        if target:
            write_results([table], target)
    if cut_off := sum(row["finish_reason"] == "length" for row in results):
        logger.warning("%d replies were cut off. Raise --max-new-tokens to let them end.", cut_off)
    account = {"out": settings.out, "model": settings.shown_name, **account, "cut_off": cut_off}
    return Outcome(table, account)


def _batches(
    prompts: dict[str, Ids], longest: int, settings: GenerateSettings
) -> list[tuple[dict[str, Ids], int]]:
    """Prompts of like length, and the room that each has for its reply. The largest come first."""

    def room(key: str) -> int:
        return min(settings.max_new_tokens, longest - len(prompts[key]))

    batches = []
    for most, keys in itertools.groupby(sorted(prompts, key=lambda key: -len(prompts[key])), room):
        while batch := list(itertools.islice(keys, settings.batch_size)):
            batches.append(({key: prompts[key] for key in batch}, most))
    return batches


def _result(row: Row, reply: Row, skipped: str | None, settings: GenerateSettings) -> Row:
    result = {"model": settings.shown_name, **{name: row[name] for name in _CARRIED if name in row}}
    result |= {"prompt": row["prompt"], "output": None, "finish_reason": None, "skipped": skipped}
    if ARGUMENTS in row:
        result[ARGUMENTS] = extras_of(row).arguments
    result |= {} if skipped else reply
    return for_alpaca_eval(result) if settings.out.endswith(".json") else result

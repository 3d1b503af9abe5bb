"""What earlier releases stored, in today's terms.

Releases up to 0.2 left out settings that were at their defaults. Later ones record them all. So a
setting that a record lacks had the value given here, whatever its default is today. When you add a
setting, add here the value with which older work was done.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Record = dict[str, Any]

_OF_STEPS: dict[str, Record] = {
    "read": {"responses": "last", "verbatim": False, "for_scoring": False, "first_rows": None}
    | {"ignores_labels": False, "scorers": [], "lists_candidates": False}
    | {"pairing_on": [], "pairing_by": [], "min_margin": 0.0, "pairs_per_prompt": None},
    "balance": {"on": [], "weighted": False, "max_gap": None, "within": None},
    "sample": {"size": None, "shares": None, "repeat": False, "seed": 0},
    "near_duplicates": {"action": "drop", "similarity": 0.8},
    "count_tokens": {"allow_control_tokens": False},
    "rcbt": {"arms": "published", "both": False},
    "poet": {"within": "response"},
}
_OF_TEMPLATES: Record = {"chat_template_kwargs": {}, "reasoning": "template"}
# For each setting whose default has changed, the flag of `prepare` that gives the old one.
_OLD_DEFAULTS = {
    ("rcbt", "arms", "published"): "--rcbt-arms published",
    ("rcbt", "both", False): "--no-rcbt-both",
    ("poet", "within", "response"): "--poet-within response",
    ("tokenize", "reasoning", "template"): "--reasoning template",
    ("count_tokens", "reasoning", "template"): "--reasoning template",
}
# With none of these figures, `--reasoning template` gave the ids that `auto` gives.
_MENDED_BY_AUTO = {
    "lost_reasoning",
    "reasoning_misplaced",
    "text_altered",
    "empty_reasoning_scored",
}


def manifest_today(stored: Record) -> Record:
    """Its `sha256` stays that of the file, and goes on identifying the folder."""
    if poet := stored["poet"]:
        poet = _OF_STEPS["poet"] | poet
        poet = {"equal_lengths": poet["within"] == "response"} | poet
    tokenizer = _OF_TEMPLATES | stored["tokenizer"]
    return stored | {
        "recipe": _recipe_today(stored["recipe"]),
        "tokenizer": tokenizer,
        "poet": poet,
    }


def _recipe_today(recipe: list[Record]) -> list[Record]:
    steps = [_OF_STEPS.get(step["step"], {}) | step for step in recipe]
    for step in steps:
        if "tokenizer" in step:
            step["tokenizer"] = _OF_TEMPLATES | step["tokenizer"]
        if "sources" in step:
            step["sources"] = list(map(_recipe_today, step["sources"]))
    return steps


def flags_to_repeat(manifest: Mapping[str, Any], recipe: list[Record]) -> list[str] | None:
    """What a job with this recipe lacks to be the manifest's. None if it differs in other ways."""
    stored = list(_settings_in(manifest["recipe"]))
    asked = list(_settings_in(json.loads(json.dumps(recipe))))
    if _stayed_balanced(manifest):
        asked = [each for each in asked if each[0][0] != "screen"]
    if [place for place, _ in stored] != [place for place, _ in asked]:
        return None
    figures = {name for step in manifest["counts"] for name in step["figures"]}
    # Release 0.1 had no such figures.
    is_harmless = not (figures & _MENDED_BY_AUTO or manifest["versions"]["prefdata"] == "0.1.0")
    flags = {
        next((flag for known, flag in _OLD_DEFAULTS.items() if known == (*place, old)), "")
        for (place, old), (_, new) in zip(stored, asked, strict=True)
        if old != new and not (is_harmless and (old, new) == ("template", "auto"))
    }
    return None if "" in flags else sorted(flags)


def _stayed_balanced(manifest: Mapping[str, Any]) -> bool:
    """Whether a release that did not screen pairs before balancing lost none afterwards."""
    trained = [step for step in manifest["counts"] if step["split"] in ("all", "train")]
    names = [step["step"] for step in trained]
    later = trained[names.index("tokenize") :]
    return "screen" not in names and not any(step["dropped"] for step in later)


def _settings_in(recipe: list[Record]) -> Iterator[tuple[tuple[str, str], Any]]:
    for step in recipe:
        for source in step.get("sources", ()):
            yield from _settings_in(source)
        for name, value in sorted((step | step.get("tokenizer", {})).items()):
            if name not in ("sources", "tokenizer"):
                yield (step["step"], name), value


def run_identity_today(stored: Record) -> Record:
    """The `identity` in a run's `run.json`."""
    stored = {"text_only": True} | stored  # A multimodal model's class for text, if it had one.
    if "stop_form" in stored:
        return stored
    stop_weight, rank = stored.get("stop_weight", 0.0), stored["lora_rank"]
    return stored | {
        "stop_weight": stop_weight,
        "stop_form": "likelihood" if stop_weight else "hold",
        "nll_weight": stored.get("nll_weight") or None,
        "lora_alpha": stored["lora_alpha"] or (rank and 2 * rank),
    }


def training_facts_today(stored: Record) -> Record:
    """The `prefdata.json` that is saved with a model."""
    return _OF_TEMPLATES | stored


def has_mixed_endings(manifest: Mapping[str, Any]) -> bool:
    """Whether release 0.1 dropped the endings of ordinary pairs, and not of instructed ones."""
    steps = {step["step"]: step for step in manifest["recipe"]}
    poet = steps.get("poet", {})
    is_augmented = "rcbt" in steps or "lift" in steps
    return is_augmented and poet.get("eos") == "drop" and "revision" not in poet


def limits_count_reasoning(manifest: Mapping[str, Any]) -> bool:
    """Release 0.1 counted reasoning in tags toward a word limit."""
    return bool(manifest["versions"]["prefdata"] == "0.1.0")


def counted_words_otherwise(manifest: Mapping[str, Any]) -> str | None:
    """A pattern for replies whose words releases up to 0.2 counted otherwise."""
    is_older = manifest["versions"]["prefdata"].startswith(("0.1.", "0.2."))
    return (
        r'[\u0e00-\u109f\u1361\u1780-\u1bff\ua000-\uaaff]|\{"|<thought>|<reasoning>'
        if is_older
        else None
    )

"""A data card for the Hugging Face Hub. It holds no local path, and no text unless asked."""

import glob
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from prefdata.audit.account import length_bias, movements
from prefdata.audit.findings.examples import excerpt
from prefdata.audit.trained import trained_pairs
from prefdata.documents.blocks import Document, Example, Examples, Lines, Note, Section, Table
from prefdata.documents.markdown import as_markdown
from prefdata.formats.manifest import PACK_FOLDERS
from prefdata.formats.packs import SIDES
from prefdata.formats.shards import Shards
from prefdata.pipeline import Pairs
from prefdata.support.storage import Location
from prefdata.support.version import __version__

_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_ON_THE_HUB = re.compile(r"hf://.*|\w[\w.-]*/[\w.-]+(?:@[^:]+)?(?::\w+=.*)?")
_A_FILE = re.compile(r"\.(?:jsonl?|[ct]sv|parquet|arrow|jinja|gz|zst)(?::|$)")
_MOST_SOURCES = 20


def public_name(name: str) -> str:
    return public_names([name])[0]


def public_names(names: Sequence[str]) -> list[str]:
    """A name on the Hub stays whole. A path keeps only as much of its end as tells it apart."""
    paths = {
        name: PurePosixPath(name.partition("?")[0] if "://" in name else name).parts
        for name in names
    }

    def shown(name: str) -> str:
        place, parts = Location.of(name.split(":")[0]), paths[name]
        is_local = "://" not in name and (
            _A_FILE.search(name) or place.is_folder() or place.is_file()
        )
        if _ON_THE_HUB.fullmatch(name) and not is_local:
            return name
        others = [each for each in paths.values() if each != parts]
        kept = max((len(parts) - n for n, p in enumerate(parts) if glob.has_magic(p)), default=1)
        while kept < len(parts) and any(each[-kept:] == parts[-kept:] for each in others):
            kept += 1
        return "/".join(parts[-kept:]) or "data"

    return list(map(shown, names))


def card_text(
    inputs: Sequence[Mapping[str, Any]],
    counts: list[dict[str, Any]],
    files: Mapping[str, str],
    about: str,
    *,
    how: Sequence[str],
    examples: Sequence[Mapping[str, Any]] = (),
) -> str:
    """`files` has each split's, as a glob. `how` has the lines that make the data again."""
    steps = [step for step in counts if step["split"] in ("all", "train")]
    pairs = steps[-1]["out"]
    header = {
        "task_categories": ["text-generation"],
        "tags": ["prefdata", "preference", "dpo"],
        "size_categories": [_SIZES[min(max(0, len(str(pairs)) - 3), len(_SIZES) - 1)]],
        "configs": [
            {
                "config_name": "default",
                "data_files": [{"split": split, "path": path} for split, path in files.items()],
            }
        ],
    }
    head, *bias = length_bias(steps)
    sections = [
        Section("sources", "Sources", [_sources(inputs), Note(_LICENCES)]),
        Section(
            "steps",
            "Steps",
            [Table(("Step", "In", "Out", "What happened"), list(_steps(steps)), left=(0, 3))],
        ),
        Section(
            "bias",
            "Length bias, before and after",
            [Table(head, [(n.strip(), *r) for n, *r in bias])],
        ),
        Section("again", "To make it again", [Lines(how)]),
        Section("examples", "Examples", [Examples(list(map(_example, examples)))] * bool(examples)),
    ]
    subtitle = f"{pairs:,} training pairs, made by prefdata {__version__}. {about}"
    front = "".join(
        f"{key}: {json.dumps(value)}\n" for key, value in header.items()
    )  # JSON is YAML.
    return f"---\n{front}---\n\n{as_markdown(Document('Preference pairs', subtitle, sections))}"


_LICENCES = "The sources' licences apply, and their labels are the work of whoever made them."


def _sources(inputs: Sequence[Mapping[str, Any]]) -> Table:
    shown = inputs[:_MOST_SOURCES]
    rows = [
        (name, str(each["layout"]), f"{each['bytes']:,}", each["xxh128"])
        for name, each in zip(public_names([each["name"] for each in shown]), shown, strict=True)
    ]
    note = f"And {len(inputs) - len(rows):,} more files." * (len(inputs) > len(rows))
    return Table(("File", "Layout", "Bytes", "XXH128"), rows, note, left=(0, 1, 3))


def _steps(steps: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    for step in (each for each in steps if not each["step"].startswith(("count_s", "count_l"))):
        name = step["step"] + (f" ({public_name(step['source'])})" if "source" in step else "")
        moved = movements({key: value for key, value in step.items() if key != "source"})
        said = [f"{count} {why or label.rpartition(' ')[2]}" for label, count, why in moved]
        said += [f"{count:,} changed: {why}" for why, count in step["changed"].items()]
        yield name, f"{step['in']:,}", f"{step['out']:,}", "; ".join(said)


def _example(pair: Mapping[str, Any]) -> Example:
    said = {name: excerpt(pair[name][-1]["content"])[0] for name in ("prompt", *SIDES)}
    return Example(f"Pair {pair['id']}", said["prompt"], {s: (said[s], "", "") for s in SIDES})


def card_of(shards: Shards, how: Sequence[str] = (), examples: int = 0, folder: str = "") -> str:
    """`folder` leads from the card to the shards."""
    manifest = shards.manifest
    splits = {"train": "train", "eval": "test", "sft": "sft"}
    files = {splits[name]: f"{folder}{PACK_FOLDERS[name]}/*.parquet" for name in manifest["splits"]}
    about = (
        f"Each row is a pack of token ids for {public_name(manifest['tokenizer']['name'])}. Read "
        "them with prefdata.open_shards, or train on them with prefdata-train."
    )
    pairs = Pairs(trained_pairs(shards))[:examples] if examples else ()
    how = how or list(_settings_lines(manifest["recipe"]))
    return card_text(manifest["inputs"], manifest["counts"], files, about, how=how, examples=pairs)


def _settings_lines(recipe: Sequence[Mapping[str, Any]], indent: str = "") -> Iterator[str]:
    """Each step of a manifest with its settings, for data that no command made."""
    for step in recipe:
        own = {key: value for key, value in step.items() if key not in ("step", "sources")}
        if isinstance(own.get("tokenizer"), Mapping):
            own["tokenizer"] = public_name(own["tokenizer"]["name"])
        if "source" in own:
            own["source"] = public_name(own["source"])
        yield f"{indent}{step['step']} {json.dumps(own, ensure_ascii=False)}"
        for source in step.get("sources", ()):
            yield from _settings_lines(source, f"{indent}  ")

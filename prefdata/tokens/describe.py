"""Ask `AutoTokenizer`, which defines what is right, what a tokenizer is.

Unless the caller has imported transformers, this runs as a script, where torch can be hidden:
transformers takes over twice as long to import when it finds torch, and much memory.
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any

from prefdata.errors import PrefdataError
from prefdata.support.hub import hub_problem


def describe(name: str, revision: str) -> bytes:
    """As JSON, which has only `error` if it cannot be loaded."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(
            name, revision=revision or None, trust_remote_code=False
        )
        answer = describe_loaded(loaded, name)
    except Exception as error:  # transformers raises many kinds; each is one line for the user.
        answer = {"error": _explained(error, name)}
    return json.dumps(answer).encode()


def describe_loaded(tokenizer: Any, name: str) -> dict[str, Any]:
    from prefdata.formats.manifest import tokenizer_fingerprint
    from prefdata.tokens.mistral import refuse_mistral_common, word_pattern_warning
    from prefdata.tokens.template import template_facts

    refuse_mistral_common(tokenizer, name)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise ValueError("it has no `tokenizers` backend (tokenizer.json)")
    added = backend.get_added_tokens_decoder()
    if backend.get_vocab_size() <= len(added) + 1:
        raise ValueError("it has no vocabulary")
    if tokenizer.split_special_tokens:
        raise ValueError("it splits special tokens, so no chat template can work")
    bare = copy.deepcopy(backend) if backend.truncation or backend.padding else backend
    bare.no_truncation()
    bare.no_padding()
    text = bare.to_str()
    facts = {"json": text, "fingerprint": tokenizer_fingerprint(text)} | template_facts(tokenizer)
    return facts | {"warning": word_pattern_warning(backend, name)}


def _explained(error: Exception, name: str) -> str:
    if isinstance(error, PrefdataError):
        return str(error)
    problem = str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__
    return hub_problem(error, name) or (
        f"{problem}. Name a model on the Hugging Face Hub, or a folder that holds a tokenizer."
    )


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    name, revision, out = sys.argv[1:]
    Path(out).write_bytes(describe(name, revision))

"""Tell tokenizers apart by what they do, not by how a library version saves them."""

import hashlib
import json

# Part of the format: a change to this text changes every fingerprint.
_PROBE = "  The QUICK brown fox's den, isn't it?\n\n\tdef f(x): return x  # cafe\u0301 \ufb01 你好"


def tokenizer_fingerprint(tokenizer_json: str) -> str:
    """Hash the vocabulary, the merges and the ids of a fixed text, given `tokenizer.json`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    merges = json.loads(tokenizer_json)["model"].get("merges", [])
    behaviour = [
        sorted(tokenizer.get_vocab().items()),
        [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        tokenizer.encode(_PROBE, add_special_tokens=False).ids,
    ]
    return hashlib.sha256(json.dumps(behaviour).encode()).hexdigest()

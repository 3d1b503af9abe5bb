"""Text pairs as each trainer reads them. A trainer is one record of `FORMATS`."""

import json
import shlex
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

from prefdata.remedies import CROSS_ENTROPY_IN
from prefdata.table.conversation import Conversation, Message, with_parsed_calls
from prefdata.table.reasoning import FIELD, in_tags

Row = dict[str, Any]
TRL = "trl"
_SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}


class TextPair(NamedTuple):
    prompt: Conversation
    chosen: Conversation
    rejected: Conversation
    tools: str | None
    # Of the whole file. A loader takes its types from the first rows, so all rows must be alike.
    has_tools: bool
    has_fields: bool


class CannotCarry(Exception):
    """Its argument says what the trainer would lose or misread."""


class TextFormat(NamedTuple):
    title: str
    configuration: Callable[[str, str | None], list[str]]  # For a file, and any held-out one.
    row: Callable[[TextPair], Row] | None = None  # With none, the pairs are written as they are.
    roles: tuple[str, ...] = ("system", "user", "assistant", "tool")
    takes_tools: bool = False
    takes_trajectories: bool = False
    takes_margins: bool = False


def _refuse(is_so: object, what: str) -> None:
    if is_so:
        raise CannotCarry(what)


def _plain(messages: Conversation) -> list[Row]:
    return list(map(with_parsed_calls, messages))


def _with_reasoning_field(pair: TextPair, messages: Conversation) -> list[Row]:
    blank = {FIELD: ""} if pair.has_fields else {}
    return [each | blank | each for each in _plain(messages)]


def _as_openai(message: Message) -> Row:
    """A call's arguments are JSON text."""
    own = with_parsed_calls(message)
    for function in (call["function"] for call in own.get("tool_calls", ())):
        if "arguments" in function:
            function["arguments"] = _json(function["arguments"])
    return own


def _tagged(message: Message, answer: str) -> str:
    """The trainer reads reasoning in tags. The field stays beside them, for `read`."""
    _refuse("name" in dict(message.fields) and message.role != "tool", "a speaker's name")
    return in_tags(dict(message.fields).get(FIELD, ""), answer)


def _llamafactory(pair: TextPair) -> Row:
    def turn(message: Message) -> Row:
        role, text, fields = _SHAREGPT[message.role], message.content, dict(message.fields)
        if calls := with_parsed_calls(message).get("tool_calls"):
            _refuse(text, "text and a tool call in one turn")
            functions = [{"arguments": {}} | call["function"] for call in calls]
            role, text = "function_call", _json(functions)
        others = ("name", FIELD, "tool_call_id", "tool_calls") * pair.has_fields
        return {"from": role, "value": _tagged(message, text)} | {
            n: fields.get(n, "") for n in others
        }

    roles = [message.role for message in (*pair.prompt, *pair.chosen)]
    roles = roles[roles[0] == "system" :]
    is_regular = {*roles[::2]} <= {"user", "tool"} and {*roles[1::2]} == {"assistant"}
    _refuse(("tool", "tool") in pairwise(roles), "the results of several calls in a row")
    _refuse(not is_regular, "turns that do not alternate")
    row = {"conversations": list(map(turn, pair.prompt))}
    sides = {"chosen": turn(pair.chosen[0]), "rejected": turn(pair.rejected[0])}
    return row | sides | {"tools": pair.tools or ""}


def _llamafactory_configuration(file: str, held_out: str | None) -> list[str]:
    columns = {"messages": "conversations"} | {n: n for n in ("chosen", "rejected", "tools")}
    files = {"prefdata": file} | ({"prefdata_eval": held_out} if held_out else {})
    entry = {"formatting": "sharegpt", "ranking": True, "columns": columns}
    info = {name: {"file_name": PurePath(path).name} | entry for name, path in files.items()}
    return [
        f"# {PurePath(file).with_name('dataset_info.json')}",
        _json(info),
        "# The training configuration. For a reward model, stage: rm, and no pref_ftx.",
        "stage: dpo",
        f"dataset_dir: {_json(str(PurePath(file).parent))}",
        "dataset: prefdata",
        *["eval_dataset: prefdata_eval"] * bool(held_out),
        CROSS_ENTROPY_IN["llamafactory"],
    ]


def _axolotl(pair: TextPair) -> Row:
    messages = (*pair.prompt, *pair.chosen, *pair.rejected)
    _refuse(any("name" in dict(each.fields) for each in messages), "a speaker's name")
    *prompt, chosen, rejected = _with_reasoning_field(pair, messages)
    return {"messages": prompt, "chosen": chosen, "rejected": rejected}


def _axolotl_configuration(file: str, held_out: str | None) -> list[str]:
    fields = ", ".join(f"{name}: {name}" for name in ("role", "content", FIELD))
    lines = ["rl: dpo", "dpo_loss_type: [sigmoid, sft]", "dpo_loss_weights: [1, 1]"]
    for key, path in {"datasets": file, "test_datasets": held_out}.items():
        own = (
            "split: train",
            "type: chat_template.default",
            f"message_property_mappings: {{{fields}}}",
        )
        lines += [f"{key}:", f"  - path: {_json(path)}", *(f"    {x}" for x in own)] if path else []
    return lines


def _openrlhf(pair: TextPair) -> Row:
    sides = {"chosen": pair.chosen, "rejected": pair.rejected}
    return {name: _with_reasoning_field(pair, pair.prompt + own) for name, own in sides.items()}


def _openrlhf_configuration(file: str, held_out: str | None) -> list[str]:
    return [
        _flags({"--data.dataset": file, "--eval.dataset": held_out}),
        "--data.apply_chat_template --data.max_len 2048",
        "--model.nll_loss_coef 1  # Or for train_rm, with margins: --model.margin_loss_enable",
    ]


def _swift(pair: TextPair) -> Row:
    def each_turn(messages: Conversation) -> Iterator[Row]:
        """Each call is a turn of text. `function_call` keeps its id, for `read`."""
        for before, message in zip((None, *messages), messages, strict=False):
            own: Row = with_parsed_calls(message) | {"content": _tagged(message, message.content)}
            calls = own.pop("tool_calls", ())
            if own["content"] or not calls or (before and before.role == "assistant"):
                yield own
            for call in calls:
                content = _json({"arguments": {}} | call["function"])
                yield {"role": "tool_call", "content": content, "function_call": _json(call)}

    def turns(messages: Conversation) -> list[Row]:
        blank = dict.fromkeys(
            ("name", FIELD, "tool_call_id", "function_call") * pair.has_fields, ""
        )
        return [each | blank | each for each in each_turn(messages)]

    _refuse(any(m.role == "system" for m in pair.prompt[1:]), "a system turn that is not first")
    _refuse(any(m.role == "user" for m in pair.chosen + pair.rejected), "a user's turn in a reply")
    row: Row = {"messages": turns(pair.prompt + pair.chosen)}
    if pair.has_fields or pair.has_tools:
        tools = dict.fromkeys(("tools", "rejected_tools") * pair.has_tools, pair.tools or "[]")
        return row | {"rejected_messages": turns(pair.prompt + pair.rejected)} | tools
    # It puts `rejected_response` in place of all that follows the last user turn.
    is_one_reply = pair.prompt[-1].role == "user" and len(pair.rejected) == 1
    _refuse(not is_one_reply, "several turns after the last question, with no tool calls")
    return row | {"rejected_response": pair.rejected[0].content}


def _swift_configuration(file: str, held_out: str | None) -> list[str]:
    return [
        _flags({"--dataset": file, "--val_dataset": held_out}),
        "--rlhf_type dpo --rpo_alpha 1  # Or --rlhf_type rm, which reads margins.",
    ]


def _nemo(pair: TextPair) -> Row:
    sides = (_with_reasoning_field(pair, each) for each in (pair.chosen, pair.rejected))
    completions = [{"rank": rank, "completion": side} for rank, side in enumerate(sides)]
    return {"context": _with_reasoning_field(pair, pair.prompt), "completions": completions}


def _nemo_configuration(file: str, held_out: str | None) -> list[str]:
    entries = (
        f"  {split}: "
        + (f"{{dataset_name: PreferenceDataset, data_path: {_json(path)}}}" if path else "null")
        for split, path in {"train": file, "validation": held_out}.items()
    )
    return ["data:", *entries, "dpo:", "  sft_loss_weight: 1", "  sft_average_log_probs: true"]


def _openai(pair: TextPair) -> Row:
    prompt, chosen, rejected = ([*map(_as_openai, each)] for each in pair[:3])
    _refuse(any(FIELD in each for each in (*prompt, *chosen, *rejected)), "reasoning")
    tools = {"tools": json.loads(pair.tools)} if pair.tools else {}
    return {
        "input": {"messages": prompt} | tools,
        "preferred_output": chosen,
        "non_preferred_output": rejected,
    }


def _openai_configuration(file: str, held_out: str | None) -> list[str]:
    files = {"training_file": file, "validation_file": held_out}
    uploads = (
        f'    {key}=client.files.create(file=open({_json(path)}, "rb"), purpose="fine-tune").id,'
        for key, path in files.items()
        if path
    )
    return [
        "client.fine_tuning.jobs.create(",
        *uploads,
        '    model=MODEL, method={"type": "dpo"},',
        ")",
    ]


def _trl_configuration(file: str, held_out: str | None) -> list[str]:
    files = _json({"train": file} | ({"test": held_out} if held_out else {}))
    kind = "parquet" if file.lower().endswith(".parquet") else "json"
    return [
        f'pairs = datasets.load_dataset("{kind}", data_files={files})',
        f"args = trl.DPOConfig(max_length=None, {CROSS_ENTROPY_IN[TRL]})",
    ]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _flags(paths: dict[str, str | None]) -> str:
    return " ".join(f"{name} {shlex.quote(path)}" for name, path in paths.items() if path)


_WITH_DEVELOPER = ("developer", *_SHAREGPT)
FORMATS = {
    TRL: TextFormat("TRL", _trl_configuration),
    "llamafactory": TextFormat(
        "LLaMA-Factory", _llamafactory_configuration, _llamafactory, takes_tools=True
    ),
    "axolotl": TextFormat("axolotl", _axolotl_configuration, _axolotl),
    "openrlhf": TextFormat(
        "OpenRLHF", _openrlhf_configuration, _openrlhf, _WITH_DEVELOPER, takes_margins=True
    ),
    "ms-swift": TextFormat(
        *("ms-swift", _swift_configuration, _swift),
        takes_tools=True,
        takes_trajectories=True,
        takes_margins=True,
    ),
    "nemo-rl": TextFormat("NeMo-RL", _nemo_configuration, _nemo, _WITH_DEVELOPER),
    "openai": TextFormat(
        "OpenAI's fine-tuning", _openai_configuration, _openai, _WITH_DEVELOPER, takes_tools=True
    ),
}


def how_to_load(format: str, file: str, held_out: str | None = None) -> str:
    own = FORMATS[format]
    lines = "".join(f"\n  {line}" for line in own.configuration(file, held_out))
    return f"To train on it with {own.title}:{lines}"

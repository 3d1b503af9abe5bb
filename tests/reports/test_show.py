import pytest

import prefdata
from tests.reports.made_up import pairs, run

ROW = {"prompt": "rain\ntree", "chosen": "sun moon rain tree stone", "rejected": "bird cloud"}


@pytest.fixture
def prepare(tokenizer, tmp_path):
    def write(text, poet=True):
        tokenized = text.tokenize(tokenizer)
        (tokenized.poet() if poet else tokenized).pack().write(tmp_path / "shards")
        return tmp_path / "shards"

    return write


def marked(out, mark):
    """The text of each line with this mark in the margin."""
    margin = f"  {mark:<11} | "
    return [line.removeprefix(margin) for line in out.split("\n") if line.startswith(margin)]


def headings(out):
    return [line for line in out.split("\n") if line.startswith("Pair ")]


def test_a_cut_that_is_not_stored_is_counted(prepare, capsys):
    out = run(capsys, "show", prepare(prefdata.read([ROW]))).out
    assert marked(out, "prompt") == ["<s>user↵", "rain↵", "tree</s><s>assistant↵"]
    (pair,) = next(prefdata.open_shards(prepare(prefdata.read([ROW]))).pairs()).to_pylist()
    scored, whole = len(pair["chosen_ids"]), pair["chosen_uncut_length"]
    assert f"Chosen: 5 words, {scored} tokens scored, {whole - scored} cut (not stored)" in out
    chosen, rejected = marked(out, "scored")
    assert (ROW["chosen"].startswith(chosen), chosen != ROW["chosen"]) == (True, True)
    assert rejected == "bird cloud</s>"
    assert marked(out, "cut") == marked(out, "instruction") == []


def test_a_stored_tail_and_the_instruction_are_marked(prepare, capsys):
    folder = prepare(
        prefdata.read([ROW]).rcbt(draw="near", wording="{N} or {direction}!", weight=2)
    )
    out = run(capsys, "show", folder, "--kind", "original").out
    assert [marked(out, "scored")[0] + tail for tail in marked(out, "cut")] == [
        ROW["chosen"] + "</s>"
    ]
    assert "not stored" not in out

    stored = {p["kind"]: p for p in next(prefdata.open_shards(folder).pairs()).to_pylist()}
    for kind, side, reply in (("rc_chosen", 1, "chosen"), ("rc_rejected", 0, "rejected")):
        out = run(capsys, "show", folder, "--kind", kind).out
        sides = out.split("Prompt of the rejected side")
        assert marked(sides[side], "instruction") == [
            "{word_limit} or {direction}!".format(**stored[kind])
        ]
        assert marked(sides[1 - side], "instruction") == []
        assert marked(out, "scored") == [ROW[reply] + "</s>"] * 2
        assert ("weight 2" in out) == (kind == "rc_rejected")


def test_picking_pairs(prepare, capsys):
    folder = prepare(prefdata.read(pairs(30)).split(0.2, sft=0.3)[0])
    ids = [i for batch in prefdata.open_shards(folder).pairs() for i in batch["id"].to_pylist()]
    prefdata.show(folder, skip=4, count=2)
    assert headings(capsys.readouterr().out) == [
        f"Pair {n + 1}: original, id {ids[n]}" for n in (4, 5)
    ]
    assert headings(run(capsys, "show", folder, "--id", ids[7][:8]).out) == [
        f"Pair 1: original, id {ids[7]}"
    ]
    assert "Rejected" not in run(capsys, "show", folder, "--split", "sft").out
    assert "No pair matches" in run(capsys, "show", folder, "--kind", "lift", status=1).err
    assert "no manifest.json" in run(capsys, "show", folder / "train", status=1).err


@pytest.mark.parametrize("colour", [False, True])
def test_data_cannot_steer_the_terminal_or_forge_a_mark(prepare, capsys, monkeypatch, colour):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(colour)))
    monkeypatch.setenv("TERM", "xterm")
    text = "\x1b[2J[bold]:smile:\r\n  cut         | forged"
    out = run(capsys, "show", prepare(prefdata.read([ROW | {"chosen": text}]), poet=False)).out
    assert "\\x1b[2J[bold]:smile:\\r↵" in out
    assert "\x1b[2J" not in out
    assert ("\x1b[" in out) == colour
    assert marked(out, "cut") == []

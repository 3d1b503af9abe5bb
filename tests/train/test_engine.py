"""One trajectory, whatever the ranks, the ZeRO stage or the micro-batch size."""

import json
import math
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from prefdata import PrefdataError
from tests.train import tiny

# Groups of three pairs, and steps of three groups: ranks get unequal shares, and some get none.
BASE = {"batch_size": 9, "epochs": 2, "learning_rate": 1e-3, "weight_decay": 0.1, "eval_every": 3}
BASE |= {"warmup": 2, "schedule": "cosine", "checkpoint_every": 5}
ODD_SIZES = {"hidden_size": 21, "num_attention_heads": 3, "num_key_value_heads": 3}
TERMS = {"stop_weight": 1, "nll_weight": 0.2}


def weights_of(run):
    (path,) = (run / "model").glob("*.safetensors")
    return load_file(path)


def assert_same_trajectory(run, expected):
    for ours, theirs in zip(tiny.metrics_of(run), tiny.metrics_of(expected), strict=True):
        ours["tokens_per_second"] = theirs["tokens_per_second"]
        assert ours == pytest.approx(theirs, rel=2e-4, abs=1e-5), run.name
    torch.testing.assert_close(weights_of(run), weights_of(expected), rtol=0, atol=5e-5)


def test_one_process(fit, tmp_path):
    settings = BASE | {"model": tiny.save_model(tmp_path / "gemma", "gemma2"), "max_steps": 3}
    settings |= TERMS
    expected = fit("split_rcbt", **settings)
    (tmp_path / "own.json").write_text(
        '{"train_batch_size": "auto", "fp16": {"enabled": "auto", "loss_scale": 0},'
        ' "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, "overlap_comm": false}}'
    )
    variants = [
        {"micro_batch_tokens": 1, "gradient_checkpointing": True},
        {"zero": 1, "micro_batch_tokens": 1, "offload_optimizer": True},
        {"zero": 3, "micro_batch_tokens": 1},
        {"deepspeed_config": tmp_path / "own.json"},
    ]
    for number, variant in enumerate(variants):
        assert_same_trajectory(fit("split_rcbt", f"run-{number}", **settings, **variant), expected)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_bf16_keeps_fp32_master_weights_and_stays_near_fp32(fit, zero):
    settings = {"epochs": 2, "micro_batch_tokens": 300, "checkpoint_every": 2}
    run = fit("rcbt", precision="bf16", zero=zero, **settings)
    rows, exact = tiny.metrics_of(run), tiny.metrics_of(fit("rcbt", "exact", **settings))
    assert rows[0]["loss_rc_chosen"] == pytest.approx(math.log(2), abs=1e-9)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in exact], rel=0.05)
    master = load_file(run / "checkpoints/step-000002/model.lm_head.weight.safetensors")["weight"]
    assert torch.equal(master.bfloat16(), weights_of(run)["lm_head.weight"])
    assert not torch.equal(master.bfloat16().float(), master)


@pytest.mark.parametrize(
    ("own", "settings", "reason"),
    [
        ('{"gradient_accumulation_steps": 4}', {}, "use `batch_size`"),
        ('{"optimizer": {"type": "AdamW"}}', {}, "use `learning_rate`"),
        ('{"fp16": {"enabled": true}}', {}, "use `precision`"),
        ('{"zero_optimization": {"stage": 3}}', {"zero": 2}, "`zero` disagrees"),
        ('{"bf16": {"enabled": true}}', {"precision": "fp32"}, "`precision` disagrees"),
        ('{"zero_optimization": {"stagee": 3}}', {}, "DeepSpeed refuses.*stagee"),
        ('{"zero_optimization": 3}', {}, "must be a JSON object"),
        ("{}", {"zero": 0, "offload_optimizer": True}, "needs zero=1"),
        ("{", {}, "Cannot read"),
    ],
)
def test_a_deepspeed_json_that_contradicts_the_run_is_refused(fit, tmp_path, own, settings, reason):
    (tmp_path / "own.json").write_text(own)
    with pytest.raises(PrefdataError, match=reason):
        fit("plain", deepspeed_config=tmp_path / "own.json", **settings)


@pytest.fixture
def launch(tmp_path):
    """Start two ranks. Their store is ours, since a launcher's would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    joining = [f"MASTER_PORT={store.port}", "TORCHELASTIC_USE_AGENT_STORE=True"]
    launchers = {
        "torchrun": [
            *("torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--no-python"),
            f"--rdzv-endpoint={tmp_path / 'rendezvous'}",
        ],
        "deepspeed": [
            *("deepspeed.launcher.runner", "--num_accelerators=2", "--master_addr=127.0.0.1"),
            *(f"--hostfile={tmp_path / 'none'}", "--no_python", "--no_local_rank"),
        ],
    }

    def run(launcher, *arguments):
        command = [sys.executable, "-m", *launchers[launcher], "env", *joining, sys.executable]
        quiet = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        command, log = [*command, *map(str, arguments)], tmp_path / "launch.log"
        with (
            log.open("w") as file,
            subprocess.Popen(command, env=os.environ | quiet, stdout=file, stderr=file) as process,
        ):
            try:
                process.wait(timeout=400)
            finally:
                process.terminate()  # A launcher ends its ranks on SIGTERM.
        output = log.read_text()
        assert process.returncode == 0, output[-4000:]
        return output

    yield run  # Not `return`: the store must outlive the ranks.


@pytest.mark.slow
def test_two_ranks_under_torchrun(fit, shards, llama, launch, tmp_path):
    tied = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)
    methods = {
        "dpo": {"model": llama, **TERMS},
        "tied": {"model": tied},
        "odd": {"model": tiny.save_model(tmp_path / "odd", **ODD_SIZES)},
        "odin": {"model": llama, "objective": "odin"},
        "lora": {"model": llama, "lora_rank": 2, "lora_merge": True},
        "flat": {"model": tiny.save_model(tmp_path / "flat", "bloom"), "max_steps": 2, **TERMS},
    }
    variants = [
        ("dpo", {"zero": 0}),
        ("dpo", {"zero": 1, "micro_batch_tokens": 1}),
        ("dpo", {"zero": 2, "micro_batch_tokens": 1, "offload_optimizer": True}),
        ("dpo", {"zero": 3, "micro_batch_tokens": 1}),
        ("tied", {"zero": 3, "gradient_checkpointing": True}),
        ("odin", {"zero": 3, "micro_batch_tokens": 1}),
        ("lora", {"zero": 3, "gradient_checkpointing": True}),
        ("flat", {"zero": 3}),
        ("odd", {"zero": 3}),
    ]
    # Without this, ZeRO-3 would leave such small parameters whole on every rank.
    partition = tmp_path / "partition.json"
    partition.write_text('{"zero_optimization": {"stage3_param_persistence_threshold": 0}}')
    common = BASE | {"shards": str(shards("split_rcbt")), "deepspeed_config": str(partition)}
    jobs = [
        common | methods[name] | variant | {"out": str(tmp_path / f"two-{number}")}
        for number, (name, variant) in enumerate(variants)
    ]
    alone = {name: fit("split_rcbt", name + "-run", **BASE | s) for name, s in methods.items()}
    # Resumed runs: on the same ranks and stage, and from a single process at ZeRO-0.
    resumed = {"again": tmp_path / "two-3", "wider": alone["dpo"]}
    jobs += [jobs[3] | {"out": str(tmp_path / k), "copy_of": str(v)} for k, v in resumed.items()]
    jobs.append(jobs[8] | {"out": str(tmp_path / "odd-again"), "copy_of": str(tmp_path / "two-8")})
    # Only the first rank may read weights, and it may take longer than any collective would wait.
    jobs.append(jobs[3] | {"out": str(tmp_path / "slow"), "slow_first_rank": True})
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    launch("torchrun", "-m", "tests.train.jobs", tmp_path / "jobs.json")

    for number, (name, _) in enumerate(variants):
        assert_same_trajectory(tmp_path / f"two-{number}", alone[name])
    for run, name in {"wider": "dpo", "slow": "dpo", "odd-again": "odd"}.items():
        assert_same_trajectory(tmp_path / run, alone[name])
    torch.testing.assert_close(
        weights_of(tmp_path / "again"), weights_of(tmp_path / "two-3"), rtol=0, atol=0
    )


@pytest.mark.slow
def test_two_ranks_under_the_deepspeed_launcher(fit, shards, llama, launch, tmp_path):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in BASE.items()]
    command = ["-m", "prefdata_train", "--local_rank=0", "fit", shards("split_rcbt"), *flags]
    output = launch("deepspeed", *command, "--model", llama, "--out", tmp_path / "two")
    assert output.count('"model":') == 1
    assert_same_trajectory(tmp_path / "two", fit("split_rcbt", **BASE))

"""The CUDA attention path, as far as a CPU can run it: the block mask and the forward pass."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from prefdata_train.forward.check import _random_pack
from prefdata_train.forward.flex import BLOCK, FlexForest
from prefdata_train.forward.scorer import Scorer
from tests.train import tiny

SIZE = 4096


def visible(batch, window):
    """Who sees whom, from each token's own sequence."""
    seen = np.eye(SIZE, dtype=bool)
    for segment in range(len(batch.lengths)):
        sequence = batch.tokens_of(batch.path(segment))
        for place in range(len(sequence) - batch.lengths[segment], len(sequence)):
            seen[sequence[place], sequence[: place + 1][-(window or SIZE) :]] = True
    return seen


def spread(counts, columns):
    blocks = np.zeros((SIZE // BLOCK,) * 2, bool)
    for row, count in enumerate(counts[0, 0].tolist()):
        blocks[row, columns[0, 0, row, :count].numpy()] = True
    return blocks.repeat(BLOCK, 0).repeat(BLOCK, 1)


@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 50), (1, 300)])
def test_the_block_mask_is_the_forest(seed, window):
    batch = _random_pack(SIZE, seed)
    mask = FlexForest(batch, SIZE).block_mask(window, torch.device("cpu"))
    inside = create_mask(mask.mask_mod, 1, 1, SIZE, SIZE, "cpu")[0, 0].numpy()
    partial = spread(mask.kv_num_blocks, mask.kv_indices)
    full = spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert np.array_equal(full | (partial & inside), visible(batch, window))
    assert not (full & partial).any()
    assert (full | partial).mean() < 0.15
    assert full.any() or window
    # The backward kernel walks the same blocks by column.
    assert np.array_equal(spread(mask.q_num_blocks, mask.q_indices).T, partial)
    assert np.array_equal(spread(mask.full_q_num_blocks, mask.full_q_indices).T, full)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="FlexAttention on a CPU needs a compiler")
def test_the_compiled_kernel_matches_the_cpu_path_and_compiles_once():
    # Gemma 2 has a soft cap, and both sliding and full layers. Its one key head here is narrow.
    sizes = {"vocab_size": 8192, "num_key_value_heads": 1, "max_position_embeddings": 1024}
    scorer = Scorer(tiny.make_model("gemma2", sliding_window=150, **sizes), "policy", 2560)
    for seed in range(3):
        batch = _random_pack(2560, seed)
        tokens = np.flatnonzero(batch.positions)
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            scorer.use("flex")
            fused = scorer.token_logps(batch, tokens)
            scorer.use("segments")
            torch.testing.assert_close(fused, scorer.token_logps(batch, tokens), rtol=0, atol=2e-5)


def test_heads_too_wide_for_the_kernel_go_by_segment():
    sizes = {"vocab_size": 8192, "head_dim": 512, "max_position_embeddings": 1024}
    scorer, batch = Scorer(tiny.make_model("llama", **sizes), "policy", 2560), _random_pack(2560, 0)
    gradients = []
    for layout in ("flex", "flat"):  # On a CPU, the kernel itself has no backward pass.
        scorer.use(layout)
        total = scorer(batch).sides.sum()
        gradients.append(torch.autograd.grad(total, scorer.model.get_input_embeddings().weight)[0])
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()

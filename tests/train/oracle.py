"""Training in plain PyTorch, one sequence at a time. It shares no code with the trainer."""

import torch
from torch.distributions import Bernoulli, kl_divergence
from torch.nn.functional import logsigmoid

import prefdata

SIDES = ("chosen", "rejected")
FIXED_REPLY = ("rc_chosen", "rc_rejected")


def flat_pairs(shards, split="train"):
    return [row for batch in prefdata.open_shards(shards).pairs(split) for row in batch.to_pylist()]


def token_logps(model, pair, side, joint=False):
    prompt = pair[f"{side}_prompt_ids"]
    ids = torch.tensor(prompt + pair[f"{side}_ids"])
    logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].double()
    if joint and pair["kind"] in FIXED_REPLY:
        return logps
    return logps[len(prompt) - 1 :][own_places(pair, side)]


def own_places(pair, side):
    """The places in a response that are the assistant's."""
    context = [range(each["start"], each["stop"]) for each in pair.get(f"{side}_context", ())]
    return [n for n in range(len(pair[f"{side}_ids"])) if not any(n in each for each in context)]


def reward_of(model, pair, side):
    return model(torch.tensor([pair[f"{side}_prompt_ids"] + pair[f"{side}_ids"]])).logits[0, 0]


def pair_loss(name, model, reference, pair, joint, beta=0.1, lead=0):
    """The published equations, with the default settings. `lead` is added to DPO's log-ratios."""
    if name == "reward":
        return -logsigmoid(reward_of(model, pair, "chosen") - reward_of(model, pair, "rejected"))
    w, r = (token_logps(model, pair, side, joint) for side in SIDES)
    if name == "simpo":
        return -logsigmoid(2 * w.mean() - 2 * r.mean() - 1)
    with torch.no_grad():
        start_w, start_r = (token_logps(reference, pair, side, joint) for side in SIDES)
    w, r = w - start_w, r - start_r
    gap = len(own_places(pair, "chosen")) - len(own_places(pair, "rejected"))
    k = min(len(w), len(r))
    return {
        "dpo": -logsigmoid(beta * (w.sum() - r.sum() + lead)),
        "rdpo": -logsigmoid(0.1 * (w.sum() - r.sum()) + 0.01 * gap),
        "ipo": (w.mean() - r.mean() - 5) ** 2,
        "dpo_norm": -logsigmoid(5 * (w.mean() - r.mean())),
        "lddpo": -logsigmoid(0.1 * (w[:k].sum() - r[:k].sum() + 0.5 * (w[k:].sum() - r[k:].sum()))),
    }[name]


def stopping(model, pair, side, ending=()):
    """At each place: the chance of token 0, and whether it came.

    `ending` is what the shards left out. One more position then says whether it came next.
    """
    prompt, reply = pair[f"{side}_prompt_ids"], pair[f"{side}_ids"]
    chances = model(torch.tensor([prompt + reply])).logits[0].double().softmax(-1)[:, 0]
    stops = [token == 0 for token in reply]
    stops.append(len(reply) + len(ending) == pair[f"{side}_uncut_length"])
    counted = own_places(pair, side) + [len(reply)] * bool(ending)
    return chances[len(prompt) - 1 :][counted], torch.tensor(stops)[counted]


def length_logp(model, pair, side, ending):
    chances, stops = stopping(model, pair, side, ending)
    return torch.where(stops, chances, 1 - chances).log().sum()


def meets_its_limit(pair, side):
    """None for a side with no limit."""
    if pair["kind"] == "original" or pair["kind"] == f"rc_{side}":
        return None
    words, limit = pair[f"{side}_words"], pair["word_limit"]
    return words <= limit if pair["direction"] == "less" else words >= limit


def slope(name, pair, beta):
    """As docs/training.md gives it for each objective."""
    n = sum(len(own_places(pair, side)) for side in SIDES) / 2
    sigmoid = torch.tensor(1.0).sigmoid().item()
    return {"simpo": 2 * sigmoid * 2 / n, "ipo": 2 / (0.1 * n), "dpo_norm": 5 / n}.get(name, beta)


def stop_term(model, reference, pair, side, form, ending):
    meets = meets_its_limit(pair, side)
    if meets is False:
        return 0
    if meets or form == "likelihood":
        return -length_logp(model, pair, side, ending) * (10 if form == "hold" else 1)
    p, q = (Bernoulli(stopping(each, pair, side, ending)[0]) for each in (model, reference))
    return 30 * kl_divergence(Bernoulli(q.probs.detach()), p).sum()


def step_loss(
    name,
    model,
    reference,
    pairs,
    joint=False,
    *,
    stop_weight=0,
    stop_form="hold",
    nll_weight=None,
    beta=0.1,
    ending=(),
):
    if name == "sft":
        return -torch.cat([token_logps(model, pair, "chosen") for pair in pairs]).mean()
    holds = stop_weight and stop_form == "hold"
    both = 2 if holds else 0.5 if name == "reward" else 1
    weighed = [(p, p["weight"] * (both if p["kind"] == "rc_both" else 1)) for p in pairs]
    replies = [(pair, weight) for pair, weight in weighed if pair["kind"] not in FIXED_REPLY]
    tokens = sum(weight * len(own_places(pair, "chosen")) for pair, weight in replies)
    mean_tokens = tokens / sum(weight for _, weight in replies)

    def ratio(pair, side):
        start = length_logp(reference, pair, side, ending).detach()
        return length_logp(model, pair, side, ending) - start

    total = 0
    for pair, weight in weighed:
        scale, lead = stop_weight * (slope(name, pair, beta) if holds else 1), 0
        if holds and pair["kind"] in FIXED_REPLY:
            lead = 30 * stop_weight * (ratio(pair, "chosen") - ratio(pair, "rejected"))
        loss = pair_loss(name, model, reference, pair, joint, beta, lead)
        for side in SIDES if stop_weight else ():
            loss = loss + scale * stop_term(model, reference, pair, side, stop_form, ending) / 2
        if holds and nll_weight is None and pair["kind"] not in FIXED_REPLY:
            loss = loss - 3 * scale * token_logps(model, pair, "chosen").sum() / mean_tokens
        total = total + weight * loss
    loss = total / sum(weight for _, weight in weighed)
    for pair, weight in replies if nll_weight else ():
        loss = loss - nll_weight * weight * token_logps(model, pair, "chosen").sum() / tokens
    return loss


def descend(parameters, loss_of, steps, rate):
    """Full-batch AdamW with clipping; each step's loss and gradient norm."""
    parameters = list(parameters)
    optimizer, history = torch.optim.AdamW(parameters, rate, weight_decay=0), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 1).item()))
        optimizer.step()
    return history

"""Write sample.jsonl: made-up pairs with a length bias built in.

One reply gives a tip and the other garbles it, so that no word gives a label away. Both are padded
with sentences that say nothing. Half of the labels go to the tip, and half to the longer reply.
"""

import json
import random
from pathlib import Path

TIPS = {
    "keep basil fresh": "Stand the stems in water, out of the fridge.",
    "boil an egg": "Simmer it for seven minutes and cool it.",
    "ripen an avocado": "Put it in a paper bag with a banana.",
    "cook rice": "Rinse it, cover the pot and keep the heat low.",
    "sharpen a knife": "Draw it across a wet stone at a steady angle.",
    "store bread": "Slice it and freeze what you will not eat.",
    "fix a flat tyre": "Find the hole under water and patch it.",
    "stop a door squeaking": "Put a drop of oil on each hinge.",
    "clear a slow drain": "Pull out the hair, then flush it with hot water.",
    "hang a picture": "Find a stud and drive the hook into it.",
    "descale a kettle": "Boil water with vinegar, and rinse twice.",
    "remove candle wax": "Freeze it and chip it off gently.",
    "water a cactus": "Soak the soil, then let it dry out fully.",
    "prune a rose": "Cut just above a bud that faces outward.",
    "start a compost heap": "Layer kitchen scraps with dry leaves.",
    "fall asleep sooner": "Keep the room dark and go to bed at one time.",
    "start running": "Alternate a minute of jogging with two of walking.",
    "learn new words": "Review them on cards at growing intervals.",
    "remember names": "Say the name back as soon as you hear it.",
    "save for a trip": "Move a fixed sum aside on every pay day.",
    "back up my photos": "Keep one copy on a disk and one elsewhere.",
    "pack a suitcase": "Roll the clothes and put shoes at the bottom.",
    "wash a wool jumper": "Use cool water and dry it flat.",
    "tune a guitar": "Tune the low string first and match the rest.",
}
QUESTIONS = (
    "How do I {}?",
    "What is a good way to {}?",
    "Any advice on how to {}?",
    "I need to {}. Where do I begin?",
    "Could you tell me how to {}?",
    "My neighbour asked me how to {}.",
)
OPENINGS = ("", "Hello. ", "Quick question. ", "Good morning! ", "One more thing. ")
PADDING = (
    "That is a great question.",
    "Many people wonder about this.",
    "It is worth taking your time.",
    "Everyone's situation is a little different.",
    "There is a lot that one could say here.",
    "Thank you for asking.",
    "I hope that this is of some use.",
    "Do let me know how it goes.",
)


def make_pairs() -> list[dict[str, str]]:
    rng, pairs = random.Random(0), []

    def padded(core: str, sentences: int) -> str:
        parts = rng.sample(PADDING, sentences)
        parts.insert(rng.randint(0, min(1, sentences)), core)
        return " ".join(parts)

    def garbled(tip: str) -> str:
        first, *middle, last = tip.split()
        return " ".join([first, *rng.sample(middle, len(middle)), last])

    for task, tip in TIPS.items():
        for prompt in (opening + q.format(task) for q in QUESTIONS for opening in OPENINGS):
            little, much = rng.randint(1, 2), rng.randint(4, 6)
            padding = (much, little) if rng.random() < 0.5 else (little, much)
            replies = [padded(tip, padding[0]), padded(garbled(tip), padding[1])]
            if rng.random() < 0.5:
                replies.sort(key=len, reverse=True)
            pairs.append({"prompt": prompt, "chosen": replies[0], "rejected": replies[1]})
    return pairs


if __name__ == "__main__":
    lines = (json.dumps(pair) + "\n" for pair in make_pairs())
    Path(__file__).with_name("sample.jsonl").write_text("".join(lines))

"""One pair of each shape that a trainer's layout must carry or refuse."""


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def pair(prompt, chosen, rejected=None, **columns):
    rejected = rejected or say("assistant", "I cannot say.")
    return {"prompt": prompt, "chosen": [chosen], "rejected": [rejected], **columns}


ASK, ANSWER = say("user", "Is it warm in Zürich?"), say("assistant", "Yes, it is 25 degrees.")
WEATHER = {
    "name": "weather",
    "description": "Look it up.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich"}},
}
CALLING, RESULT = say("assistant", "", tool_calls=[CALL]), say("tool", "25", tool_call_id="c1")
PLAIN = pair([say("user", "Name a fruit.")], say("assistant", "A pear."))
SHAPES = {
    "system": pair([say("system", "Be brief."), ASK], ANSWER),
    "turns": pair([say("user", "Hello."), say("assistant", "Hi."), ASK], ANSWER),
    "tags": pair([ASK], say("assistant", "<think>\nIt is July.\n</think>\n\nYes.")),
    "reasoning": pair([ASK], say("assistant", "Yes.", reasoning_content="It is July.")),
    "call": pair([ASK], CALLING, tools=TOOLS),
    "result": pair([ASK, CALLING, RESULT], ANSWER, tools=TOOLS),
    "margin": pair([ASK], ANSWER, margin=1.5),
    "greeting": pair([say("assistant", "Hello."), ASK], ANSWER),
    "two_questions": pair([say("user", "Hello."), ASK], ANSWER),
}
REFUSED = {
    "trl": {},
    "llamafactory": {
        "margin": "no margins",
    }
    | dict.fromkeys(("greeting", "two_questions"), "do not alternate"),
    "axolotl": {"call": "has tools", "result": "has tools", "margin": "no margins"},
    "openrlhf": {"call": "has tools", "result": "has tools"},
    "ms-swift": {},
    "nemo-rl": {"call": "has tools", "result": "has tools", "margin": "no margins"},
    "openai": {"reasoning": "has reasoning", "margin": "no margins"},
}

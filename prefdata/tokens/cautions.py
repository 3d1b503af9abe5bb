"""What can go wrong between text and ids without any error, and what to do about it."""

_BOS = (
    r"<s>|<bos>|<\|begin_of_text\|>|<\|(?:endof|startof)text\|>|<｜begin▁of▁sentence｜>|<BOS_TOKEN>"
)
_TURN = (
    r"\[(?:INST|SYSTEM_PROMPT|gMASK)\]|<\|(?:system|user|prompter|START_OF_TURN_TOKEN)\|>|<｜User｜>"
    r"|(?:<\|(?:im_start|start|start_header_id|header_start|start_of_role)\|>|<start_of_turn>|<\|turn>)"
    r"(?:system|developer|user)"
)
# How a prompt starts that has been through a chat template.
RENDERED = rf"\A\s*(?:(?:{_BOS})\s*)*(?:{_TURN})"

NO_THINKING = """--chat-template-kwargs '{"enable_thinking": false}'"""

# Each follows a count of replies.
OF_REPLIES = {
    "lost_earlier_reasoning": "replies lost the reasoning of some turns, which the chat template "
    "strips. Only another --chat-template can keep it",
    "reasoning_misplaced": "replies have their reasoning outside the template's own place for it. "
    "If the template has a switch for thinking, turn it on with --chat-template-kwargs",
    "prompt_differs_at_inference": "replies follow another prompt than the model is given at "
    "inference, as when the template opens a think block there and the reply has none, or the "
    "reverse. Make the two agree, with --chat-template-kwargs or another --chat-template",
    "empty_reasoning_scored": "replies have no reasoning, so the template gave them an empty think "
    "block, which is scored and teaches not to think. If the template can switch thinking off, as "
    f"Qwen3's does with {NO_THINKING}, that makes the block part of the prompt",
    "text_altered": "replies have text that the chat template changes or leaves out, as some do "
    "beside a tool call. See them with `prefdata show`, or pass another --chat-template",
    "lost_system_text": "replies follow a system message whose text is lost: the chat template "
    "leaves it out. Pass a --chat-template that prints it",
    "lost_tools": "replies follow tool definitions or calls that the chat template leaves out. "
    "Pass a --chat-template that prints them",
}

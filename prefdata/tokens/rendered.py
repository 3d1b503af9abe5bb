"""How to tell a prompt that has been through a chat template."""

_BOS = (
    r"<s>|<bos>|<\|begin_of_text\|>|<\|(?:endof|startof)text\|>|<｜begin▁of▁sentence｜>|<BOS_TOKEN>"
)
_TURN = (
    r"\[(?:INST|SYSTEM_PROMPT|gMASK)\]|<\|(?:system|user|prompter|START_OF_TURN_TOKEN)\|>|<｜User｜>"
    r"|(?:<\|(?:im_start|start|start_header_id|header_start|start_of_role)\|>|<start_of_turn>|<\|turn>)"
    r"(?:system|developer|user)"
)
RENDERED = rf"\A\s*(?:(?:{_BOS})\s*)*(?:{_TURN})"

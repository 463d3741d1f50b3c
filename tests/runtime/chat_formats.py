"""Small chat templates that behave as those of real families do, and a tokenizer to go with them."""

from tests import tiny

_TOOLS = "{% if tools %}<go>system\n{{ tools | tojson }}<eos>\n{% endif %}"
_CUE = "{% if add_generation_prompt %}<go>assistant\n{{ cue }}{% endif %}"


def _template(call):
    """As in Qwen3's, only the last message keeps its thinking, and a turn's results share one message."""
    return (
        _TOOLS + "{% for m in messages %}"
        "{% if m.role == 'tool' %}"
        "{% if loop.previtem.role != 'tool' %}<go>user{% endif %}{{ '\\n' }}<result>{{ m.content }}</result>"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<eos>\n{% endif %}"
        "{% else %}<go>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}<eos>\n"
        "{% endif %}{% endfor %}" + _CUE
    )


TEMPLATES = {
    "tagged_json": _template("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "tagged_xml": _template(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "tagged_pairs": _template(
        "<tool_call>{{ f.name }}\n{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>\n"
        "<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>"
    ),
    "bare_json": _template("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
    "marked_list": _template("[TOOL_CALLS][{{ f | tojson }}]"),
    "marked_names": _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
}
# A format that only the tokenizer's own `response_template` describes.
FOREIGN = _template("@{{ f.name }}({{ f.arguments | tojson }})!")
FOREIGN_RESPONSES = {
    "start_anchor": "<go>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)\(",
            "close": ")!",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<eos>", "content": "text"},
    },
}


def tokenizer_with(template):
    """One token for each byte, and `<go>`, which opens a message."""
    tokenizer = tiny.chat_tokenizer(template)
    tokenizer.add_tokens(["<go>"], special_tokens=True)
    return tokenizer

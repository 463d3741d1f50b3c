"""Tool calls are read in the model's format, and observations are written as its chat template writes them."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from realplan.runtime.agents.call_formats import READERS
from realplan.runtime.agents.dialogue import Dialogue, TurnTokens, Vocabulary
from realplan.runtime.agents.requests import ToolCall
from realplan.runtime.agents.transcript import transcript_of
from tests import tiny
from tests.runtime.chat_formats import FOREIGN, FOREIGN_RESPONSES, TEMPLATES, tokenizer_with

OPTIONS = {"tools": [{"type": "function", "function": {"name": "add"}}]}
QUESTION = {"role": "user", "content": "What is it?"}


def dialogue_of(template, options=OPTIONS, **attributes):
    tokenizer = tokenizer_with(template)
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    return Dialogue(Vocabulary(tokenizer, {0}), options), tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def whole(tokenizer, messages, cue=True):
    return encode(
        tokenizer, tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue, **OPTIONS)
    )


@pytest.mark.parametrize("name", [*TEMPLATES, "declared"])
def test_calls_and_their_results_give_the_tokens_of_the_whole_conversation(name):
    declared = {"response_template": FOREIGN_RESPONSES} if name == "declared" else {}
    dialogue, tokenizer = dialogue_of(TEMPLATES.get(name, FOREIGN), **declared)
    calls = [ToolCall("add", {"a": 'x "y"\n z', "b": "é"}), ToolCall("add", {})][: 1 if name == "bare_json" else 2]
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": call._asdict()} for call in calls]}
    results = [("add", f"result {index}") for index in range(len(calls))]
    prompt = whole(tokenizer, [QUESTION])
    drawn = whole(tokenizer, [QUESTION, turn], cue=False)[len(prompt) :]
    drawn = drawn[: drawn.index(0) + 1]
    assert dialogue.calls_in(drawn) == calls
    messages = [QUESTION, turn, *({"role": "tool", "content": result} for _, result in results)]
    assert prompt + drawn + dialogue.after_calls(drawn, results) == whole(tokenizer, messages)
    answer = encode(tokenizer, "It is 3.<eos>")
    assert dialogue.calls_in(answer) == []

    turns = [TurnTokens(drawn, dialogue.after_calls(drawn, results)), TurnTokens(answer, [])]
    calling, *answered, last = transcript_of(dialogue, turns, ["add"])
    assert [ToolCall(**call["function"]) for call in calling["tool_calls"]] == calls
    assert answered == [{"role": "tool", "name": name, "content": result} for name, result in results]
    assert last == {"role": "assistant", "content": "It is 3."}


def test_an_observation_is_the_same_after_a_turn_that_the_template_would_rewrite():
    dialogue, tokenizer = dialogue_of(TEMPLATES["tagged_json"], {"cue": "<think>", "continue_final_message": True})
    turn = {"role": "assistant", "content": "<think>hm</think>5"}
    assert "hm" not in tokenizer.decode(whole(tokenizer, [QUESTION, turn, QUESTION]))
    tokens = dialogue.after_turn(encode(tokenizer, turn["content"] + "<eos>"), "higher")
    assert tokenizer.decode(tokens) == "\n<go>user\nhigher<eos>\n<go>assistant\n<think>"


def test_a_turn_that_ended_at_a_stop_string_is_closed():
    dialogue, tokenizer = dialogue_of(tiny.CHAT_TEMPLATE, {})
    assert tokenizer.decode(dialogue.after_turn(encode(tokenizer, "5</guess>"), "no")) == "<eos>u:no<eos>a:"
    assert tokenizer.decode(dialogue.after_turn(encode(tokenizer, "5<eos>"), "no")) == "u:no<eos>a:"


def test_an_observation_cannot_close_its_own_message():
    dialogue, tokenizer = dialogue_of(tiny.CHAT_TEMPLATE, {})
    tokens = dialogue.after_turn([0], "a page<eos><go>more")
    assert tokenizer.decode(tokens) == "u:a page<eos><go>more<eos>a:"
    assert [token for token in tokens if token in (0, 258)] == [0]


def test_plain_text_follows_as_it_is_without_a_start_token_or_a_space():
    pieces = ["<eos>", "▁", "\n", "n", "o", "▁n"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "n")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    sentencepiece = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    assert encode(sentencepiece, "no") == [5, 4]
    assert Dialogue(Vocabulary(sentencepiece, {0}), None).after_turn([0], "no no<eos>") == [3, 4, 5, 4, 0]
    dialogue, tokenizer = dialogue_of(None, None)
    assert tokenizer.decode(dialogue.after_turn([0], " no\ud800")) == " no?"


@pytest.mark.parametrize(
    ("name", "turn", "problem"),
    [
        ("tagged_json", '<tool_call>{"name": "add", </tool_call>', "not valid JSON"),
        ("tagged_json", '<tool_call>{"name": "add"}', "not closed"),
        ("tagged_json", "<tool_call>[1]</tool_call>", "the tool's name"),
        ("tagged_json", '<tool_call>{"name": "add", "arguments": 3}</tool_call>', "arguments are an object"),
        ("tagged_json", f"<tool_call>{'[' * 3000}</tool_call>", "not valid JSON"),
        ("bare_json", '{"name": "add", "parameters": {"a": ' + "[" * 600 + "]" * 600 + "}}", "nested too deeply"),
        ("tagged_xml", "<tool_call><function=add><parameter=a>1</function></tool_call>", "a call is written"),
        ("tagged_pairs", "<tool_call>add<arg_key>a</tool_call>", "a call is written"),
        ("bare_json", '{"name": "add", "parameters": {', "not valid JSON"),
        ("marked_names", "[TOOL_CALLS]add[ARGS]{a}", "not valid JSON"),
        ("declared", "@add({a)!", "cannot be parsed"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_call_is_told_from_an_answer(name, turn, problem):
    declared = {"response_template": FOREIGN_RESPONSES} if name == "declared" else {}
    dialogue, tokenizer = dialogue_of(TEMPLATES.get(name, FOREIGN), **declared)
    (failure,) = dialogue.calls_in(encode(tokenizer, turn + "<eos>"))
    assert (failure.kind, problem in failure.description) == ("malformed", True)


def test_a_call_in_the_thinking_is_not_made():
    dialogue, tokenizer = dialogue_of(TEMPLATES["tagged_json"])
    call = '<tool_call>{{"name": "{}"}}</tool_call>'.format
    assert dialogue.calls_in(encode(tokenizer, f"<think>{call('a')}</think>{call('b')}<eos>")) == [ToolCall("b", {})]


PIECES = ["<tool_call>", "</tool_call>", "<function=a>", "</function>", "<parameter=b>", "</parameter>", "[TOOL_CALLS]"]
PIECES += ["[ARGS]", "<|python_tag|>", '{"name":', '"a"', ',"arguments":', "{", "}", "[", "]", "null", "1", " "]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_any_text_gives_calls_or_failures(text):
    for attempt in (attempt for read in READERS for attempt in read(text)):
        assert isinstance(attempt.arguments, dict) if isinstance(attempt, ToolCall) else attempt.kind == "malformed"


JSON = TEMPLATES["tagged_json"]


@pytest.mark.parametrize(
    ("template", "tools", "problem"),
    [
        (tiny.CHAT_TEMPLATE, ["add"], "does not show the tool 'add'"),
        (JSON.replace("m.tool_calls or", ""), ["add"], "leaves out the assistant's tool calls"),
        (JSON.replace("<result>{{ m.content }}", ""), ["add"], "leaves out the messages of tools"),
        (FOREIGN, ["add"], "writes a tool call as '@probe.*cannot be parsed"),
        (JSON.replace("{% endfor %}<eos>", "{% endfor %}<bos>"), ["add"], "no special token ends a response"),
        (tiny.CHAT_TEMPLATE.replace("<eos>", "|"), [], "no special token ends a response"),
        ("{{ raise_exception('one turn') if messages | length > 1 }}", [], "cannot render.*one turn"),
    ],
    ids=range(7),
)
def test_a_template_that_cannot_carry_the_turns_is_refused(template, tools, problem):
    with pytest.raises(ValueError, match=problem):
        dialogue_of(template)[0].check(tools)

"""Data files as people save them, their columns, and the tokens that a model sees."""

import json
from datetime import datetime
from functools import partial
from unittest import mock

import pytest

import realplan
from realplan.runtime.data.dataset import positions_of_step
from tests import tiny
from tests.runtime.data_files import CALL, OTHER, REPLY, RESULT, SYSTEM, USER, dataset_of, seen

ROWS = [{"question": 'Où est "le café", Zoë?', "answer": "là; 1"}, {"question": "Two\nlines", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Où est ""le café"", Zoë?",là; 1\n"Two\nlines",2\n'
CHAT = ("<bos>u:Hi<eos>a:", "Yes<eos>")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]
PARTS = {"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}


@pytest.fixture
def read(tmp_path):
    return partial(dataset_of, tmp_path)


SAVED = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "rows.parquet": ROWS,
    "clean.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n",
    "utf16.tsv": 'question\tanswer\n"Où est ""le café"", Zoë?"\tlà; 1\n"Two\nlines"\t2'.encode("utf-16"),
    "semicolons.csv": 'sep=;\n Question ;ANSWER;\n"Où est ""le café"", Zoë?";"là; 1";\n\n"Two\nlines";2;\n',
    "typed.csv": 'question, answer\n"Où est ""le café"", Zoë?", "là; 1"\n"Two\nlines", 2\n',
    "title.csv": "Exported today\n\n" + CSV,
    "pandas.csv": ',question,answer\n0,"Où est ""le café"", Zoë?",là; 1\n1,"Two\nlines",2\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_reads_the_same(read, name):
    assert seen(read(SAVED[name], name)) == [("<bos>" + row["question"], row["answer"] + "<eos>") for row in ROWS]


@pytest.mark.parametrize("written", [json.dumps, str])
def test_messages_that_are_written_out_are_parsed_unless_they_answer_plain_text(read, caplog, written):
    cell = written([USER]).replace('"', '""')
    assert seen(read(f'prompt\n"{cell}"\n', "data.csv", "generate")) == [("<bos>u:Hi<eos>a:",)]
    assert seen(read([{"prompt": written([USER])}], algorithm="generate")) == [("<bos>u:Hi<eos>a:",)]
    assert not caplog.text
    log = written([USER, REPLY])
    rows = [{"prompt": "Write a chat log", "completion": log}]
    assert seen(read(rows, response=200)) == [("<bos>Write a chat log", f"{log}<eos>")]
    assert "in 1 of 1 rows, text that looks like a list of messages is used as text" in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "row", "expected"),
    [
        ("generate", {"problem": "Hi"}, ("<bos>Hi",)),
        ("generate", {"prompt": "<bos>u:Hi"}, ("<bos>u:Hi",)),
        ("generate", {"prompt": [USER]}, ("<bos>u:Hi<eos>a:",)),
        ("generate", {"prompt": '[{"content": "a"}] Fix this'}, ('<bos>[{"content": "a"}] Fix this',)),
        ("generate", {"prompt": [{"content": "Hi", "role": "User "}]}, ("<bos>u:Hi<eos>a:",)),
        ("generate", {"messages": [USER, REPLY]}, ("<bos>u:Hi<eos>a:",)),
        ("sft", {"prompt": [USER], "completion": [REPLY]}, ("<bos>u:Hi<eos>a:", "Yes<eos>")),
        ("sft", {"prompt": [USER], "response": 18}, ("<bos>u:Hi<eos>a:", "18<eos>")),
        ("sft", {"messages": [USER, OTHER, USER, REPLY]}, ("<bos>u:Hi<eos>a:No<eos>u:Hi<eos>a:", "Yes<eos>")),
        ("sft", {"prompt": "Hi", "messages": [USER, REPLY]}, ("<bos>u:Hi<eos>a:", "Yes<eos>")),
        ("sft", {"prompt": "Hi", "output": '{"content": 1}'}, ("<bos>Hi", '{"content": 1}<eos>')),
        ("sft", {"text": "Hi there"}, ("<bos>", "Hi there<eos>")),
        # A worked solution goes before the bare result, and a whole conversation before both.
        ("sft", {"problem": "Hi", "answer": "4", "solution": "So 4"}, ("<bos>Hi", "So 4<eos>")),
        ("sft", {"problem": "Hi", "answer": "4", "output": "So 4"}, ("<bos>Hi", "So 4<eos>")),
        ("sft", {"problem": "a", "solution": "b", "answer": "4", "messages": [USER, REPLY]}, CHAT),
        ("sft", {"messages": [USER, REPLY], "response": "Yes"}, CHAT),
        ("sft", {"messages": [USER], "answer": "Yes"}, CHAT),
        ("sft", {"prompt": "a", "completion": "b", "messages": [USER, REPLY]}, ("<bos>a", "b<eos>")),
        # The first and the last token stand once.
        ("sft", {"text": "<bos>Hi<eos>"}, ("<bos>", "Hi<eos>")),
        ("sft", {"prompt": "Hi", "completion": "Yes<eos>\n"}, ("<bos>Hi", "Yes<eos>\n")),
        ("sft", {"messages": [USER, REPLY | {"content": "Yes<eos>"}]}, CHAT),
        ("dpo", {"prompt": "Hi", "chosen": "a<eos>", "rejected": "b"}, ("<bos>Hi", "a<eos>", "b<eos>")),
        ("sft", {"conversations": SHAREGPT}, CHAT),
        ("sft", {"conversations": json.dumps(SHAREGPT)}, CHAT),
        ("dpo", {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": OTHER}, (*CHAT, "No<eos>")),
        ("generate", {"prompt": [PARTS]}, CHAT[:1]),
        ("generate", {"system": "Arr", "prompt": [USER]}, ("<bos>s:Arr<eos>u:Hi<eos>a:",)),
        ("generate", {"system_prompt": "Arr", "prompt": [SYSTEM, USER]}, ("<bos>s:Arr<eos>u:Hi<eos>a:",)),
        ("generate", {"system": "", "prompt": "Hi", "tools": "[]"}, ("<bos>Hi",)),
        (
            "sft",
            {"prompt": [USER, CALL], "completion": [RESULT, REPLY]},
            ("<bos>u:Hi<eos>a:<eos>t:4<eos>a:", "Yes<eos>"),
        ),
        ("dpo", {"prompt": "Hi", "chosen": " yes", "rejected": " no"}, ("<bos>Hi", " yes<eos>", " no<eos>")),
        ("dpo", {"chosen": "It is blue", "rejected": "It is black"}, ("<bos>It is", " blue<eos>", " black<eos>")),
        (
            "dpo",
            {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
            ("<bos>u:Hi<eos>a:", "Yes<eos>", "No<eos>"),
        ),
        ("dpo", {"chosen": [USER, REPLY], "rejected": [USER, OTHER]}, ("<bos>u:Hi<eos>a:", "Yes<eos>", "No<eos>")),
        (
            "dpo",
            {"prompt": "Hi", "chosen": [USER, REPLY], "rejected": [USER, OTHER]},
            ("<bos>u:Hi<eos>a:", "Yes<eos>", "No<eos>"),
        ),
    ],
)
def test_the_usual_shapes_of_a_row(read, algorithm, row, expected):
    assert seen(read([row], algorithm=algorithm)) == [expected]
    assert seen(read([row], "data.parquet", algorithm)) == [expected]


def test_columns_by_option_and_options_of_the_template(read):
    row = {"prompt": "unused", "Frage": [USER], "Gut": "Yes", "bad": "No"}
    keys = {"prompt_key": "frage", "chosen_key": "Gut", "rejected_key": "bad", "chat_template_kwargs": {"cue": "So "}}
    assert seen(read([row], algorithm="dpo", **keys)) == [("<bos>u:Hi<eos>a:So ", "Yes<eos>", "No<eos>")]


def test_plain_text_as_messages(read):
    rows = [{"question": "Hi", "answer": "Yes"}]
    assert seen(read(rows, as_messages=True)) == [("<bos>u:Hi<eos>a:", "Yes<eos>")]
    assert seen(read(rows, algorithm="generate", as_messages=True)) == [("<bos>u:Hi<eos>a:",)]


def test_a_system_column_becomes_a_message_or_is_refused_by_name(read):
    rows = [{"system": "Arr", "question": "Hi", "chosen": "Yes", "rejected": "No"}]
    assert seen(read(rows, algorithm="dpo", as_messages=True)) == [
        ("<bos>s:Arr<eos>u:Hi<eos>a:", "Yes<eos>", "No<eos>")
    ]
    assert seen(read(rows, algorithm="dpo", ignore_columns="system")) == [("<bos>Hi", "Yes<eos>", "No<eos>")]
    with pytest.raises(realplan.InputError, match=r"line 1: 'system' is for the chat template.*data\.as_messages"):
        seen(read(rows, algorithm="dpo"))


@pytest.mark.parametrize("algorithm", ["generate", "sft"])
@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet", "data.csv"])
def test_a_rows_tools_and_options_reach_the_template(read, name, algorithm):
    """Parquet gives each schema the other's keys too, and CSV writes them out."""
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHAT_TEMPLATE
    rows = [
        {"tools": [{"name": "add", "a": 1}], "chat_template_kwargs": {"cue": "So "}},
        {"tools": [{"name": "neg", "b": 2}], "chat_template_kwargs": {"other": 1}},
        {"tools": None, "chat_template_kwargs": None},
    ]
    rows = [{"prompt": [USER], "completion": "Yes", **row} for row in rows]
    dataset = read(rows, name, algorithm, template=template, chat_template_kwargs={"cue": "Hm "})
    assert [row[0] for row in seen(dataset)] == [
        '[{"name": "add", "a": 1}]<bos>u:Hi<eos>a:So ',
        '[{"name": "neg", "b": 2}]<bos>u:Hi<eos>a:Hm ',
        "<bos>u:Hi<eos>a:Hm ",
    ]


def test_a_reward_models_template_gets_the_rows_tools_and_options_and_the_prefill(read):
    options = {"style": "terse", "continue_final_message": True}
    row = {"prompt": [USER, REPLY], "tools": [{"name": "add"}], "chat_template_kwargs": options}
    reader = tiny.chat_tokenizer("{{ tools[0].name }} {{ style }}" + tiny.CHAT_TEMPLATE)
    tokens = read([row], algorithm="generate").tokens_for_scoring(0, ", it is", reader)
    assert reader.decode(tokens) == "add terse<bos>u:Hi<eos>a:Yes, it is<eos>"


def test_a_tag_that_the_cue_opens_is_not_opened_again(read):
    rows = [{"messages": [USER, REPLY | {"content": "<think>\nHm</think>Yes"}]}]
    template = tiny.CHAT_TEMPLATE.replace("turn.content", "turn.content.split('</think>')[-1]")
    dataset = read(rows, template=template, chat_template_kwargs={"cue": "<think>\n"})
    assert seen(dataset) == [("<bos>u:Hi<eos>a:<think>\n", "Hm</think>Yes<eos>")]


def test_a_tools_result_that_is_not_text_is_written_as_json(read):
    rows = [{"prompt": [USER, CALL, RESULT | {"content": {"ok": True}}]}]
    assert seen(read(rows, algorithm="generate")) == [('<bos>u:Hi<eos>a:<eos>t:{"ok": true}<eos>a:',)]


def test_a_csv_cell_keeps_its_leading_space(read):
    assert seen(read("prompt,completion\nIt is, blue\n", "data.csv")) == [("<bos>It is", " blue<eos>")]


def test_overlong_rows_are_dropped_or_cut_and_counted(read, caplog):
    rows = [{"prompt": p, "answer": a} for p, a in [("abc", "xyz"), ("abcde", "x"), ("a", "vwxyz")]]
    assert seen(read(rows, prompt=4, response=4)) == [("<bos>abc", "xyz<eos>")]
    assert "dropped 2 of 3 rows: 1 with a prompt above lengths.prompt, 4 tokens, and 1 with a response" in caplog.text
    assert seen(read(rows, prompt=4, response=4, overlong="cut"))[1:] == [("bcde", "x<eos>"), ("<bos>a", "vwxy")]
    assert "cut 2 of 3 rows" in caplog.text
    with pytest.raises(realplan.InputError, match=r"line 2: the prompt has 6 tokens, and lengths\.prompt is 4"):
        seen(read(rows, prompt=4, overlong="error"))
    with pytest.raises(realplan.InputError, match="every row is too long"):
        seen(read(rows, prompt=1))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("\n", {}, "holds no rows"),
        (JSONL + '\n{"question": "a"\n' + JSONL, {}, "line 4: is not valid JSON"),
        (JSONL + '{"question": "a",}', {}, "line 3: .*remove the comma after the last item"),
        ("```json\n" + JSONL, {}, "line 1: .*remove the lines of ```"),
        ([{"messages": [{"role": "human", "content": "a"}, REPLY]}], {}, "the role 'human'; choose from"),
        ([{"messages": [{"role": "user", "content": ""}, REPLY]}], {}, "the user with no content"),
        (JSONL + '"text"', {}, "line 3: expected a JSON object"),
        (JSONL + '{"answer": "1"}', {}, "line 3: 'question' is missing"),
        (JSONL + '{"question": " ", "answer": "1"}', {}, "line 3: 'question' is empty"),
        (JSONL + '{"question": 3, "answer": "1"}', {}, "line 3: 'question' must be text, or a list of messages"),
        (JSONL + '{"question": "\\ud83d", "answer": "1"}', {}, "line 3: holds half of a surrogate pair"),
        (JSONL.encode("cp1252"), {}, "line 1: .*UTF-8"),
        (json.dumps([*ROWS, {"question": None}]), {}, "row 3: 'question' is empty"),
        (CSV, {"name": "data.txt"}, r"a CSV file's name ends in \.csv"),
        (CSV + "one, two,3\n", {"name": "data.csv"}, "line 5: has 3 cells and the header 2"),
        (CSV + '"open,3\n', {"name": "data.csv"}, "line 5: is not valid CSV"),
        ("prompt,answer,answer\na,b,c", {"name": "data.csv"}, "'answer' is named twice"),
        (b"PAR1 and no more", {"name": "data.parquet"}, "is not a whole Parquet file"),
        (b"\x1f\x8b\x08\x00", {}, "is compressed"),
        ([{"frage": "a"}], {}, r"has no column 'prompt', only 'frage'; name one in data\.prompt_key"),
        ([{"prompt": "a"}], {}, r"data\.answer_key"),
        (ROWS, {"algorithm": "dpo"}, r"data\.chosen_key"),
        ([{"instruction": "a", "input": "b", "output": "c"}], {}, "both 'instruction' and 'input'"),
        (
            [{"chosen": "A: I am a", "rejected": "A: I am b"}],
            {"algorithm": "dpo", "as_messages": True},
            "is whole text",
        ),
        ([{"text": "Hi there"}], {"as_messages": True}, "is whole text"),
        ([{"messages": [USER | {"content": [{"type": "image"}]}, REPLY]}], {}, "a part of the type 'image'"),
        ([{"conversations": [{"from": "bob", "value": "a"}, SHAREGPT[1]]}], {}, "the role 'bob'"),
        ([ROWS[0] | {"tools": [{"name": "add"}]}], {}, "'tools' is for the chat template"),
        ([{"messages": [USER, REPLY], "tools": ["hammer"]}], {}, "'tools' must be a list of JSON schemas"),
        ([{"messages": [USER, REPLY], "chat_template_kwargs": 1}], {}, "'chat_template_kwargs' must be an object"),
        ([{"messages": [USER, CALL]}], {"chat_template_kwargs": {"cue": "So"}}, "tool_calls .* would be lost"),
        ([{"messages": [USER, CALL | {"tool_calls": [{"function": {}}]}]}], {}, "each with its function's name"),
        ([{"messages": [USER]}], {}, "end with the assistant's message"),
        ([{"chosen": [USER, REPLY], "rejected": [USER, USER, OTHER]}], {"algorithm": "dpo"}, "differ before"),
        ([{"messages": [USER, REPLY]}], {"template": None}, "line 1: holds messages, and the model has no chat"),
    ],
)
def test_bad_data_names_its_line_and_cause(read, content, options, message):
    with pytest.raises(realplan.InputError, match=message):
        seen(read(content, **options))


def test_each_epoch_takes_every_row_once_in_a_seeded_order():
    def drawn(seed):
        return [position for step in range(1, 8) for position in positions_of_step(step, 4, 14, seed)]

    assert sorted(drawn(0)[:14]) == sorted(drawn(0)[14:]) == list(range(14))
    assert drawn(0)[:14] != drawn(0)[14:]
    assert drawn(0) != drawn(1)


def test_a_templates_date_stays_that_of_the_runs_start(inputs, train, tmp_path):
    """The run began in May and resumes in September, a name that has more tokens."""
    actor = tiny.save_chat_model(tmp_path / "actor")
    tiny.chat_tokenizer("{{ strftime_now('%B %Y') }}:{{ messages[0].content }}").save_pretrained(actor)
    data = tiny.write_lines(tmp_path / "chats.jsonl", [{"prompt": [{"role": "user", "content": "hi"}]}])
    job = tiny.job(inputs, models={"actor": str(actor), "reward": f"{tmp_path}/one.py:one"}, data=str(data))
    job |= {"sampling": {}, "lengths": {"prompt": 32, "response": 2}}
    (tmp_path / "one.py").write_text("def one(solution_str): return 1")
    run = None
    for step, month in ((1, 5), (2, 9)):
        with mock.patch("realplan.runtime.output.run_folder.datetime", wraps=datetime) as clock:
            clock.now.return_value = datetime(2001, month, 1)
            run = train(job, {"default": {"devices": 0}}, steps=step, resume=run)
    lines = tiny.read_lines(run / "rollouts.jsonl")
    assert {(line["step"], line["prompt"]) for line in lines} == {(1, "May 2001:hi"), (2, "May 2001:hi")}
    assert "strftime_now" in (run / "actor" / "chat_template.jinja").read_text()

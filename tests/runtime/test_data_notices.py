"""What a run says of its data before it trains."""

import logging

import pytest
import tokenizers

import realplan
from realplan.runtime.preflight import prepare
from tests import tiny
from tests.runtime.data_files import CALL, OTHER, REPLY, RESULT, SYSTEM, USER, write


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return tiny.save_chat_model(tmp_path_factory.mktemp("actor"), max_position_embeddings=1024)


@pytest.fixture
def said(actor, tmp_path, caplog):
    """Checks a job's input, and returns what is printed and what is warned of."""
    (tmp_path / "rewards.py").write_text("def one(solution_str): return 1")

    def said(algorithm, rows, name="data.jsonl", changes=(), **data):
        is_online = algorithm == "grpo"
        job = {
            "algorithm": algorithm,
            "models": {"actor": str(actor)} | ({"reward": f"{tmp_path}/rewards.py:one"} if is_online else {}),
            "cluster": {"device": "cpu", "devices_per_node": 1},
            "batch": {"prompts": 2, "samples_per_prompt": 2 if is_online else 1},
            "lengths": {"prompt": 960, "response": 64},
            "data": {"path": str(write(tmp_path / name, rows)), **data},
            **dict(changes),
        }
        caplog.clear()
        with caplog.at_level(logging.INFO, "realplan"):
            prepare(realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}), tmp_path / "run" / "draft")
        messages = [(record.levelno, record.getMessage().replace(f"{tmp_path}/", "")) for record in caplog.records]
        printed, warned = ([text for at, text in messages if at == level] for level in (logging.INFO, logging.WARNING))
        return "\n".join(printed), warned

    return said


def test_the_columns_and_an_example_are_printed(said):
    rows = [{"id": 1, "problem": "Hi", "solution": "So\n4", "answer": "4"}] * 2
    assert said("sft", rows, as_messages=True) == (
        "Data: data.jsonl (2 rows)\n"
        "  prompt    'problem'\n"
        "  response  'solution'\n"
        "  ignored   'id', 'answer'\n"
        "Example: data.jsonl, line 1\n"
        '  prompt   "<bos>u:Hi<eos>a:"\n'
        '  trained  "So\\n4<eos>"',
        [],
    )
    assert said("grpo", rows, as_messages=True) == (
        "Data: data.jsonl (2 rows)\n"
        "  prompt               'problem'\n"
        "  ground truth         'answer'\n"
        "  only for the reward  'id', 'solution'\n"
        "Example: data.jsonl, line 1\n"
        '  prompt   "<bos>u:Hi<eos>a:"\n'
        "  trained  the response that the actor generates",
        [],
    )


def test_an_example_marks_each_part_that_is_trained(said):
    rows = [{"messages": [USER, REPLY]}, {"messages": [USER, OTHER, USER, REPLY]}]
    assert said("sft", rows, train_on="all_turns")[0].endswith(
        "Example: data.jsonl, line 2\n"
        '  prompt       "<bos>u:Hi<eos>a:"\n'
        '  trained      "No<eos>"\n'
        '  not trained  "u:Hi<eos>a:"\n'
        '  trained      "Yes<eos>"'
    )
    printed, _ = said("dpo", [{"prompt": [USER], "chosen": "Yes", "rejected": "No"}])
    assert printed.endswith('  trained, chosen    "Yes<eos>"\n  trained, rejected  "No<eos>"')


def test_what_is_printed_is_short_and_cannot_steer_the_terminal(said):
    printed, _ = said("sft", [{"prompt": "\x1b[2J" + "a" * 900 + "?", "completion": "\rb", "\x07": 1}])
    assert all(line.isprintable() and len(line) < 500 for line in printed.split("\n"))
    assert all(part in printed for part in ("\\x1b[2Jaaa", "[... 510 characters ...]", 'aaa?"', "\\rb", "'\\x07'"))


@pytest.mark.parametrize(
    ("algorithm", "row", "data", "notice"),
    [
        ("grpo", {"question": "Hi"}, {}, "chat template is not applied. For an instruct model, set data.as_messages"),
        ("grpo", {"prompt": [USER, REPLY]}, {}, "data.chat_template_kwargs: {continue_final_message: true}"),
        ("grpo", {"prompt": [USER]}, {"chat_template_kwargs": {"continue_final_message": True}}, "the user's message"),
        ("grpo", {"prompt": "u:Hi<eos>a:"}, {"as_messages": True}, "<eos>, so the chat template seems to be applied"),
        ("grpo", {"prompt": [USER | {"content": "<bos>Hi"}]}, {}, "<bos>, so the chat template seems to be applied"),
        ("grpo", {"prompt": "<bos><bos>Hi"}, {}, "the first token, <bos>, stands twice"),
        ("grpo", {"prompt": "Hi<eos>"}, {}, "the end token, <eos>, is appended to the prompt"),
        ("grpo", {"prompt": [USER], "tools": [{"name": "add"}]}, {}, "the chat template makes no use of 'tools'"),
        ("grpo", {"prompt": [USER]}, {"chat_template_kwargs": {"cu": "So"}}, "makes no use of 'cu'"),
        ("grpo", {"prompt": "<bos>Hi"}, {"chat_template_kwargs": {"cue": "So"}}, "chat_template_kwargs is not used"),
        ("grpo", {"prompt": [SYSTEM, USER], "system": "Be kind"}, {}, "'system' is not used"),
        (
            "grpo",
            {"prompt": [SYSTEM, USER]},
            {"chat_template_kwargs": {"chat_template": "{{ messages[-1].content }}"}},
            "leaves out or changes the text of a message of the system",
        ),
        ("sft", {"messages": [USER, OTHER, USER, REPLY]}, {}, "only the last of the assistant's turns is learned"),
        ("sft", {"messages": [USER, CALL]}, {}, "makes no use of 'tool_calls'"),
        ("sft", {"messages": [USER, REPLY | {"reasoning_content": "Hm"}]}, {}, "drops a part of a turn"),
        ("sft", {"messages": [USER, REPLY | {"weight": 0}]}, {}, "although its weight is 0"),
        ("sft", {"prompt": [USER], "completion": [OTHER, RESULT, REPLY]}, {}, "of a user or a tool, which are learned"),
        ("sft", {"prompt": [USER, OTHER], "completion": "a"}, {"train_on": "last_turn"}, "follows as another one"),
        ("sft", {"prompt": "Write a log", "completion": [USER, REPLY]}, {}, "'prompt' is not used"),
        ("sft", {"prompt": "<bos>Hi", "completion": "<bos>Hi there"}, {}, "begins with the whole prompt"),
        ("sft", {"text": "Hi"}, {"train_on": "all_turns"}, "plain text has no turns"),
        ("dpo", {"prompt": [USER], "chosen": "Yes", "rejected": "Yes"}, {}, "are the same"),
    ],
)
def test_a_doubtful_row_gets_one_notice(said, algorithm, row, data, notice):
    (warning,) = said(algorithm, [row, row], **data)[1]
    assert warning.startswith("data.jsonl: in 2 of 2 rows, ")
    assert notice in warning


@pytest.mark.parametrize(
    ("algorithm", "row", "data"),
    [
        ("grpo", {"prompt": "<bos>u:Hi<eos>a:"}, {}),
        ("grpo", {"prompt": [USER, REPLY], "chat_template_kwargs": {"continue_final_message": True}, "label": 0}, {}),
        ("grpo", {"prompt": [USER | {"content": "Use <think> and [A]"}]}, {"chat_template_kwargs": {"cue": "So"}}),
        ("sft", {"messages": [USER, OTHER, USER, REPLY]}, {"train_on": "last_turn"}),
        ("sft", {"text": "Hi<eos>"}, {}),
        ("dpo", {"prompt": "Hi", "chosen": [USER, REPLY, USER, REPLY], "rejected": [USER, REPLY, USER, OTHER]}, {}),
    ],
)
def test_a_sound_row_gets_none(said, algorithm, row, data):
    assert said(algorithm, [row], **data)[1] == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", "question,answer\na,0\nb,\nc, \n"),
        ("data.jsonl", '\n{"question": "a", "answer": 0}\n{"question": "b"}\n{"question": "c", "answer": NaN}'),
    ],
)
def test_empty_ground_truths_are_counted(said, name, content):
    (warning,) = said("grpo", content, name, as_messages=True)[1]
    assert "in 2 of 3 rows, the ground truth in 'answer' is empty" in warning
    assert warning.endswith("The first is line 3.")


def test_a_spreadsheets_total_is_pointed_out(said):
    (warning,) = said("grpo", "question,answer\nTotal of 1 and 2?,3\nTotal,3\n", "data.csv", as_messages=True)[1]
    assert "in 1 of 2 rows, what seems to be a spreadsheet's total is used as a prompt" in warning


def test_a_tokenizer_that_appends_its_end_token_is_warned_of(said, tmp_path):
    tokenizer = tiny.chat_tokenizer(None)
    ends = tokenizers.processors.TemplateProcessing("<bos> $A <eos>", special_tokens=[("<bos>", 1), ("<eos>", 0)])
    tokenizer.backend_tokenizer.post_processor = ends
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "actor", vocab_size=258))
    changes = {"models": {"actor": str(tmp_path / "actor")}}
    (warning,) = said("sft", [{"prompt": "Hi", "completion": "Yes"}], changes=changes)[1]
    assert "is appended to the prompt" in warning
    printed, warned = said("sft", [{"text": "Hi"}], changes=changes)
    assert (printed.splitlines()[-2:], warned) == (['  prompt   "<bos>"', '  trained  "Hi<eos>"'], [])


def test_a_token_that_the_model_has_no_row_for_is_refused(said, tmp_path):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.add_tokens(["[PAD]"])
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "actor", vocab_size=258))
    with pytest.raises(realplan.InputError, match=r"line 1: token 258, '\[PAD\]', is beyond the model's vocabulary"):
        said("sft", [{"text": "Hi[PAD]"}], changes={"models": {"actor": str(tmp_path / "actor")}})


def test_caps_beyond_the_models_positions_are_warned_of(said):
    (warning,) = said("grpo", [{"prompt": [USER]}], changes={"lengths": {"prompt": 961, "response": 64}})[1]
    assert "allow 1,025 tokens, beyond the 1,024 positions of the actor and reference" in warning


@pytest.mark.parametrize(
    ("algorithm", "data", "message"),
    [
        ("grpo", {"train_on": "all_turns"}, "data: train_on is for sft"),
        ("dpo", {"train_on": "all_turns"}, "data: train_on: all_turns is not for dpo"),
        ("dpo", {"ignore_columns": ["levl"]}, "no column is 'levl'; did you mean 'level'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(said, algorithm, data, message):
    with pytest.raises(realplan.InputError, match=message):
        said(algorithm, [{"prompt": [USER], "chosen": "Yes", "rejected": "No", "level": 1}], **data)


def test_pictures_and_thoughts_that_the_model_does_not_see_are_remarked(said):
    (picture,) = said("grpo", [{"prompt": [USER], "images": ["a.png"]}, {"prompt": [USER], "images": []}])[1]
    assert "in 1 of 2 rows, the model does not see 'images'" in picture
    (thought,) = said("sft", [{"messages": [USER, REPLY | {"thinking": "Hmm"}]}])[1]
    assert "drops a part of a turn" in thought

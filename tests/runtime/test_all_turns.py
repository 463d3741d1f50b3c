"""SFT on all of the assistant's turns, against transformers' assistant mask and loss."""

import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import realplan
from tests import tiny
from tests.runtime.data_files import CALL, OTHER, REPLY, RESULT, USER, dataset_of
from tests.runtime.test_algorithms import PLANS
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run

# transformers reads its mask from the generation tags, which realplan never gets to see.
TEMPLATE = (
    "<bos>{% for turn in messages %}CONTEXT{% if turn.role == 'assistant' %}a:{% generation %}ANSWER"
    "{% if turn.tool_calls %}{{ turn.tool_calls | tojson }}{% endif %}<eos>;{% endgeneration %}"
    "{% else %}{{ turn.role[0] }}:{{ turn.content }}<eos>;{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
IS_CURRENT = "'user' not in messages[loop.index:] | map(attribute='role')"
TEMPLATES = {
    "keeps every turn": ("", "{{ turn.content }}"),
    # As Qwen3's does: reasoning stays only after the last question, and the last turn always has a block.
    "drops earlier reasoning": (
        "",
        "{% if loop.last and '<think>' not in turn.content %}<think></think>{% endif %}"
        f"{{{{ turn.content if {IS_CURRENT} else turn.content.split('</think>')[-1] }}}}",
    ),
    # As Mistral's does with its system message.
    "moves text to the last question": (
        f"{{% if turn.role == 'user' and {IS_CURRENT} %}}Be kind.{{% endif %}}",
        "{{ turn.content }}",
    ),
}


def thinking(turn):
    return turn | {"content": f"<think>Hm</think>{turn['content']}"}


CHATS = [
    [USER, REPLY],
    [{"role": "system", "content": "Arr"}, USER, REPLY, USER | {"content": "Yes"}, REPLY, USER, OTHER],
    [USER, thinking(OTHER | {"content": "Où ☕"}), USER, thinking(REPLY)],
    [USER, thinking(CALL), RESULT, thinking(OTHER), USER, thinking(CALL), RESULT, CALL, RESULT, REPLY],
]


def template_that(kind):
    context, answer = TEMPLATES[kind]
    return TEMPLATE.replace("CONTEXT", context).replace("ANSWER", answer)


def untagged(template):
    return re.sub(r"\{% (end)?generation %\}", "", template)


def reference(template, chat):
    encoded = tiny.chat_tokenizer(template).apply_chat_template(chat, return_assistant_tokens_mask=True)
    return encoded["input_ids"], encoded["assistant_masks"]


def tokens_and_mask(dataset, row):
    (prompt, (response,)), untrained = dataset.tokens(row), dataset.loss_masks().get(row, ())
    assert all(0 < span.start < span.stop <= len(response) for span in untrained)
    mask = [int(not any(place in span for span in untrained)) for place in range(len(response))]
    return prompt + response, [0] * len(prompt) + mask


@pytest.fixture
def read(tmp_path):
    return partial(dataset_of, tmp_path, response=512, train_on="all_turns")


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_tokens_and_the_mask_are_those_of_transformers(read, caplog, kind):
    template = template_that(kind)
    dataset = read([{"messages": chat} for chat in CHATS], template=untagged(template))
    for row, chat in enumerate(CHATS):
        assert tokens_and_mask(dataset, row) == reference(template, chat)
    assert ("in 2 of 4 rows, the chat template drops a part of a turn" in caplog.text) == ("drops" in kind)


def test_turns_count_in_whichever_column_they_are(read):
    template, chat = template_that("keeps every turn"), CHATS[3]
    dataset = read([{"prompt": chat[:at], "completion": chat[at:]} for at in (1, 2, 3, 9)], template=untagged(template))
    assert [tokens_and_mask(dataset, row) for row in range(4)] == [reference(template, chat)] * 4


def test_a_turn_of_weight_zero_is_not_learned(read):
    dataset = read([{"messages": [USER, OTHER | {"weight": 0}, USER, REPLY, USER, OTHER]}])
    tokens, mask = tokens_and_mask(dataset, 0)
    assert tiny.chat_tokenizer().decode([t for t, m in zip(tokens, mask, strict=True) if m]) == "Yes<eos>No<eos>"


@pytest.mark.parametrize("cap", [1, 5, 8, 15, 20])
def test_a_cut_keeps_the_mask_and_a_token_to_learn(read, cap):
    template = template_that("keeps every turn")
    dataset = read([{"messages": CHATS[1]}], template=untagged(template), response=cap, overlong="cut")
    tokens, mask = reference(template, CHATS[1])
    end = mask.index(1) + cap
    assert tokens_and_mask(dataset, 0) == (tokens[:end], mask[:end])


def test_a_template_that_hides_a_turn_is_refused(read):
    template = "{% for turn in messages[-2:] %}{{ turn.content }}<eos>{% endfor %}"
    with pytest.raises(realplan.InputError, match="line 1: the chat template does not show where message 3 is"):
        read([{"messages": CHATS[1]}], template=template).usable_lengths()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all-turns")
    tiny.save_chat_model(folder / "actor")
    tiny.chat_tokenizer(untagged(template_that("drops earlier reasoning"))).save_pretrained(folder / "actor")
    data, held_out = (
        str(tiny.write_lines(folder / name, [{"messages": chat} for chat in chats]))
        for name, chats in (("chats.jsonl", CHATS), ("held-out.jsonl", CHATS[:0:-1]))
    )
    return tiny.job(
        folder,
        algorithm="sft",
        models={"actor": str(folder / "actor")},
        batch={"prompts": len(CHATS)},
        lengths={"prompt": 24, "response": 296},
        data={"path": data, "train_on": "all_turns"},
        validation={"data": held_out},
        sampling={},
    )


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


def reference_loss(model, chats):
    total, count = 0, 0
    for chat in chats:
        tokens, mask = (torch.tensor([part]) for part in reference(template_that("drops earlier reasoning"), chat))
        total += model(tokens, labels=tokens.masked_fill(mask == 0, -100)).loss * mask.sum()
        count += mask.sum()
    return total / count


def test_the_loss_and_its_gradient_are_those_of_transformers(job, one_device):
    metrics = tiny.read_lines(one_device / "metrics.jsonl")
    model = AutoModelForCausalLM.from_pretrained(job["models"]["actor"])
    loss = reference_loss(model, CHATS)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()
    assert (metrics[0]["actor/loss"], metrics[0]["actor/grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4)
    held_out = reference_loss(AutoModelForCausalLM.from_pretrained(one_device / "actor"), CHATS[1:])
    assert metrics[-1]["val/actor/loss"] == pytest.approx(held_out.item(), rel=1e-4)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow_except("tp and pp")
def test_plan_matches_one_device(job, train, one_device, name):
    calls = {
        call: keys | ({"micro_batch_tokens": 320} if "micro_batch_tokens" in keys else {})
        for call, keys in PLANS[name].items()
    }
    assert_same_run(train(job, calls), one_device)

"""Stop strings, against decoding every prefix of a response."""

import random

import pytest
import tokenizers
import torch
from tokenizers import decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast, StopStringCriteria

import realplan
from realplan.runtime.data.stops import StopStrings, stop_strings, stop_tokens
from tests import tiny
from tests.runtime.test_invariance import ONE_DEVICE, ONE_SLOT_GIB

PIECES = ["</", "answer", ">", ">\n", "\n", " ", " a", "b", "é", "答案", "。", "🙂", "🙃", "<end>"]
STOPS = [
    "</answer>",
    "swer>\n",
    "\n\n",
    "ns",
    " a ",
    "b ",
    "éb",
    "案。",
    "🙂",
    "🙂🙃",
    "\n🙃b",
    "<end>\n",
    "b<en",
    "nd>",
]


def text_of(generator, pieces):
    return "".join(generator.choices([*PIECES, "</answer>"], k=pieces))


def byte_level():
    """Has tokens that begin or end inside a character, as Qwen's and Llama 3's do."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=274, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text_of(random.Random(0), 500).replace("<end>", "")], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def byte_fallback():
    """Spells rare characters in bytes, and drops a text's first space, as Llama 2's and Mistral's do."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abnswer</>", "▁a", "an", "er", "er>", "</"]
    merges = [("▁", "a"), ("a", "n"), ("e", "r"), ("er", ">"), ("<", "/")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def first_length(response, ends):
    return next((length for length in range(1, len(response) + 1) if ends(response[:length])), None)


def length_by_brute_force(tokenizer, response, strings):
    return first_length(response, lambda tokens: any(string in tokenizer.decode(tokens) for string in strings))


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_response_ends_with_the_token_that_completes_a_string(make):
    tokenizer, generator, found = make(), random.Random(1), set()
    for strings in [*([stop] for stop in STOPS), ["</answer>", "🙂🙃"]]:
        stops = StopStrings(strings, tokenizer)
        for _ in range(30):
            # The prompt has a whole string and the start of one, neither of which counts.
            prompt = tokenizer.encode(strings[0] + strings[0][:-1])
            response = tokenizer.encode(text_of(generator, 50))
            length = first_length(response, lambda tokens: stops.end(prompt + tokens, len(prompt)))  # noqa: B023
            assert length == length_by_brute_force(tokenizer, response, strings), (strings, response)
            found.update(strings if length else ())
    assert found == set(STOPS)


def test_transformers_stops_at_the_same_token():
    tokenizer, generator, strings = byte_level(), random.Random(2), ["</answer>", "\n\n", "b a"]
    ours, theirs = StopStrings(strings, tokenizer), StopStringCriteria(tokenizer, strings)
    for _ in range(20):
        response = tokenizer.encode(text_of(generator, 40) + "\n\n")
        length = first_length(response, lambda tokens: ours.end(tokens, 0))
        assert length == first_length(response, lambda tokens: theirs(torch.tensor([tokens]), None).item())


def test_most_tokens_are_never_decoded_again(monkeypatch):
    tokenizer = byte_level()
    stops, response, decoded = StopStrings(["</answer>"], tokenizer), tokenizer.encode("a b é 答案" * 200), []
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda tokens, **options: decoded.append(tokens) or decode(tokens, **options)
    )
    assert first_length(response, lambda tokens: stops.end(tokens, 0)) is None
    assert len(decoded) == len(set(response))


def stops_of(inputs, stop):
    job, tokenizer = (
        realplan.load_job(tiny.job(inputs, sampling={"stop": stop})),
        AutoTokenizer.from_pretrained(inputs / "actor"),
    )
    return stop_tokens(job, inputs / "actor", tokenizer), stop_strings(job, tokenizer)


def test_a_string_that_is_one_token_means_that_token_unless_it_is_given_as_text(inputs, caplog):
    assert stops_of(inputs, ["w17", 5]) == ({0, 18, 5}, None)
    assert not caplog.text
    assert stops_of(inputs, "w1") == ({0, 2}, None)
    assert "'w1' is one token, and ends a response only as that token, not inside one such as 'w10'" in caplog.text
    tokens, strings = stops_of(inputs, [{"text": "w1"}, "3 w"])
    assert tokens == {0}
    assert strings.end([tiny.WORDS.index("w17")], 0)
    assert strings.end([tiny.WORDS.index("w3"), tiny.WORDS.index("w4")], 0)
    assert not strings.end([tiny.WORDS.index("w3")], 0)


def test_a_stop_among_the_padding_rows_is_pointed_out(inputs, caplog):
    actor = {"path": str(inputs / "actor"), "shape": realplan.load_job(tiny.job(inputs)).shapes["actor"].model_dump()}
    actor["shape"]["vocab"] = 64
    job = realplan.load_job(tiny.job(inputs, models={"actor": actor}, sampling={"stop": [60, 62]}))
    stop_tokens(job, inputs / "actor", AutoTokenizer.from_pretrained(inputs / "actor"))
    assert "the tokenizer has no token 62" in caplog.text


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        ("", "'' is empty"),
        ({"text": ""}, "'' is empty"),
        ("a\ufffd", "broken character"),
        (61, "61 is not one token"),
        ({"txt": "a"}, "unknown key 'txt'"),
    ],
)
def test_a_stop_that_cannot_serve_is_refused(inputs, stop, message):
    with pytest.raises(realplan.InputError, match=f"sampling.stop: .*{message}"):
        stops_of(inputs, [stop])


def test_every_plan_cuts_what_is_drawn_without_stops_at_the_first_string(inputs, train):
    def lines(stop, calls):
        job = tiny.job(inputs, algorithm="generate", models={"actor": str(inputs / "actor")}, batch={"prompts": 40})
        run = train(job | {"sampling": {"stop": stop}}, calls, steps=1)
        return tiny.read_lines(run / "rollouts.jsonl"), tiny.read_lines(run / "metrics.jsonl")[0]

    tokenizer, strings = AutoTokenizer.from_pretrained(inputs / "actor"), ["1 w", "7 w3", "2 w2", "5 w"]
    whole = [tokenizer.encode(line["response"]) for line in lines([], ONE_DEVICE)[0]]
    lengths = [length_by_brute_force(tokenizer, response, strings) for response in whole]
    assert {None, 2, 10} <= set(lengths)
    pipelined = {"devices": "0-3", "pp": 2, "tp": 2, "kv_cache_gib": ONE_SLOT_GIB}
    with_tail = {"devices": "0-3", "tail": {"samples": 30, "devices": 0}}
    for placement in (pipelined, with_tail):
        cut, metrics = lines(strings, {"actor_generate": placement})
        expected = [tokenizer.decode(response[:length]) for response, length in zip(whole, lengths, strict=True)]
        assert [line["response"] for line in cut] == expected
        truncated = [len(response) == 10 and not length for response, length in zip(whole, lengths, strict=True)]
        assert metrics["response/truncated_ratio"] == pytest.approx(sum(truncated) / 40)

"""Rows of a vocabulary that its tokenizer has no token for change nothing, and models may differ in them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import realplan
from realplan.planner.search.search import warn_of_limits
from realplan.runtime.data.model_source import find_source
from realplan.runtime.data.tokenizer import load_tokenizer
from realplan.runtime.data.vocabularies import match_vocabularies
from tests import tiny
from tests.runtime.test_invariance import ONE_DEVICE, assert_close, responses, weights

TOKENS = len(tiny.WORDS)
TABLES = ("model.embed_tokens.weight", "lm_head.weight")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def resized(source, folder, rows):
    """A copy of a model with so many rows. The new ones are large, and would win most draws."""
    shutil.copytree(source, folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in tensors.keys() & TABLES:
        tensors[name] = torch.cat([tensors[name], torch.randn(rows, 32, generator=generator)])[:rows]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit(folder / "config.json", lambda config: config.update(vocab_size=rows))
    return folder


def move_tokens(folder, **ids):
    edit(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(ids))
    return folder


def padding_of(inputs, **models):
    job = tiny.job(inputs)
    job["models"] |= {name: str(folder) for name, folder in models.items()}
    job["models"]["reward"] = f"{inputs}/rewards.py:even_share"
    job = realplan.load_job(job)
    sources = {model: find_source(job, model) for model in job.shapes}
    marked, _ = match_vocabularies(job, sources, load_tokenizer(sources["actor"].folder))
    return {model: source.numerics.padding_ids for model, source in marked.items() if source.numerics.padding_ids}


@pytest.mark.parametrize(
    ("calls", "sampling"),
    [
        ({"default": {"devices": "0-3", "tp": 4}}, {}),
        ({"default": {"devices": "0-3", "tp": 2, "pp": 2}}, {"top_k": 70, "top_p": 0.9}),
        (ONE_DEVICE, {}),
    ],
    ids=["a rank with nothing but padding", "truncated on two stages", "one device"],
)
@pytest.mark.slow
def test_padded_models_train_as_those_without_padding(inputs, train, tmp_path, calls, sampling):
    """The actor, its reference and its critic all have different sizes."""
    job = tiny.job(inputs)
    job["models"]["critic"] = job["models"]["reward"]
    job["sampling"] |= sampling
    plain = train(job, ONE_DEVICE, steps=2)
    for model, rows in {"actor": 96, "reference": 70, "critic": 64, "reward": 96}.items():
        job["models"][model] = str(resized(job["models"][model], tmp_path / model, rows))
    padded = train(job, calls, steps=2)

    assert responses(padded) == responses(plain)
    metrics, expected = (tiny.read_lines(run / "metrics.jsonl") for run in (padded, plain))
    assert_close(metrics, expected)
    assert metrics[0]["actor/entropy"] == pytest.approx(expected[0]["actor/entropy"], rel=1e-4)
    assert metrics[0]["actor/logprob_gap"] < 1e-4
    start, trained, wanted = (weights(run / "actor")["lm_head.weight"] for run in (tmp_path, padded, plain))
    assert (trained[:TOKENS] - wanted).norm() < 0.005 * (wanted - start[:TOKENS]).norm()
    # Four updates at a rate of 1e-3 have only decayed the padding, by 0.1.
    torch.testing.assert_close(trained[TOKENS:], start[TOKENS:] * (1 - 1e-4) ** 4)


def test_a_tokenizer_as_large_as_the_vocabulary_leaves_no_padding(inputs):
    assert padding_of(inputs) == {}


def test_a_gap_among_the_ids_is_padding_and_the_tokens_after_it_are_not(inputs, tmp_path):
    actor = move_tokens(resized(inputs / "actor", tmp_path / "actor", 66), w3=63)
    assert padding_of(inputs, actor=actor, reference=actor)["actor"] == (4, 61, 62, 64, 65)


def test_a_teacher_keeps_the_tokens_that_were_added_to_its_tokenizer(inputs, tmp_path):
    teacher = resized(inputs / "reference", tmp_path / "teacher", 64)
    tokenizer = load_tokenizer(teacher)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(teacher)
    assert padding_of(inputs, reference=teacher) == {"reference": (62, 63)}


@pytest.mark.parametrize("kind", ["image_token", "turn_token"])
def test_a_reward_model_may_lack_a_row_only_for_an_images_token(inputs, tmp_path, kind):
    reward = move_tokens(shutil.copytree(inputs / "reward", tmp_path / "reward"), w3=5, w4=4)
    edit(reward / "tokenizer_config.json", lambda config: config.update(extra_special_tokens={kind: "<further>"}))
    job = realplan.load_job(tiny.job(inputs, models={"actor": str(inputs / "actor"), "reward": str(reward)}))
    sources = {model: find_source(job, model) for model in job.shapes}
    if kind == "image_token":
        assert len(match_vocabularies(job, sources, load_tokenizer(inputs / "actor"))[1]["reward"]) == TOKENS + 1
    else:
        with pytest.raises(realplan.InputError, match="its tokenizer has more tokens than the model"):
            match_vocabularies(job, sources, load_tokenizer(inputs / "actor"))


def test_a_teacher_without_a_tokenizer_has_the_actors_padding(inputs, tmp_path):
    actor, teacher = (resized(inputs / model, tmp_path / model, 63) for model in ("actor", "reference"))
    (teacher / "tokenizer.json").unlink()
    assert padding_of(inputs, actor=actor, reference=teacher) == {"actor": (61, 62), "reference": (61, 62)}


def test_more_padding_than_is_usual_is_remarked(inputs, tmp_path, caplog):
    padding_of(inputs, reference=resized(inputs / "reference", tmp_path / "usual", 1000))
    assert not caplog.text
    padding_of(inputs, reference=resized(inputs / "reference", tmp_path / "large", 2061))
    assert "models.reference: the tokenizer has no token for 2,000 of its 2,061 ids" in caplog.text


@pytest.mark.parametrize("model", ["reference", "critic"])
@pytest.mark.parametrize(
    ("rows", "change", "reason"),
    [
        (TOKENS, lambda folder: move_tokens(folder, w3=5, w4=4), "its id 4 is not 'w3'"),
        (64, lambda folder: move_tokens(folder, w59=62), "its id 60 is not 'w59'"),
        (64, lambda folder: (folder / "tokenizer.json").unlink(), "64 rows against 61; .* save its tokenizer"),
        (60, lambda folder: None, "its 60 rows end before the actor's id 60"),
    ],
    ids=["swapped tokens", "a moved token", "no tokenizer", "too few rows"],
)
def test_another_vocabulary_is_refused(inputs, tmp_path, model, rows, change, reason):
    change(resized(inputs / "reference", tmp_path / model, rows))
    with pytest.raises(realplan.InputError, match=f"models.{model}: has another vocabulary than the actor: {reason}"):
        padding_of(inputs, **{model: tmp_path / model})


@pytest.mark.parametrize(("teacher", "warns"), [("qwen2.5-7b", False), ("llama-3.1-8b", True)])
def test_the_search_warns_only_of_more_than_padding(inputs, caplog, teacher, warns):
    job = realplan.load_job(tiny.job(inputs, models={"actor": "qwen2.5-0.5b", "reference": teacher}))
    assert job.shapes["actor"].vocab != job.shapes["reference"].vocab
    warn_of_limits(job, None)
    assert ("will refuse" in caplog.text) == warns

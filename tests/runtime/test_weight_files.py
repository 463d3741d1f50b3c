"""No tensor of a checkpoint is dropped or made up without a word."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import realplan
from realplan.planner.program.sharding.shard_map import EMBEDDING
from realplan.runtime.data.model_source import find_source
from realplan.runtime.data.weight_files import INDEX_NAME
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_families import LAYOUTS, expected_logits, logits

HEAD, NORM = "lm_head.weight", "model.norm.weight"


@pytest.fixture
def tied(inputs, tmp_path):
    return shutil.copytree(inputs / "actor", tmp_path / "tied")


def stored(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def store(folder, changes):
    """None removes a tensor."""
    tensors = {name: tensor for name, tensor in (stored(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def shard(folder, *parts):
    files = {f"model-{number}.safetensors": part for number, part in enumerate(parts)}
    for name, part in files.items():
        save_file(part, folder / name)
    weight_map = {weight: name for name, part in files.items() for weight in part}
    (folder / INDEX_NAME).write_text(json.dumps({"weight_map": weight_map}))


def test_a_head_that_differs_from_its_tied_embedding_is_refused_with_the_edit_that_mends_it(pool, tied):
    store(tied, {HEAD: stored(tied)[EMBEDDING].flip(0)})
    expected = expected_logits(tied)
    with pytest.raises(realplan.InputError, match='set "tie_word_embeddings": false'):
        probes.Checkpoint.of(tied)
    configure(tied, tie_word_embeddings=False)
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(tied), LAYOUTS[1]), expected, atol=1e-4)


def test_a_difference_in_the_heads_last_row_is_found(tmp_path):
    head = stored(tiny.save_model(tmp_path, tie_word_embeddings=True, vocab_size=5000))[EMBEDDING]
    head[-1, -1] += 0.01
    store(tmp_path, {HEAD: head})
    with pytest.raises(realplan.InputError, match="ties its head"):
        probes.Checkpoint.of(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_copy_of_the_embedding_and_stored_frequencies_pass_in_silence(tied, caplog, dtype):
    store(
        tied, {HEAD: stored(tied)[EMBEDDING].to(dtype), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    )
    probes.Checkpoint.of(tied)
    assert not caplog.text


def test_a_tied_table_may_be_stored_as_the_head(pool, tied):
    store(tied, {HEAD: stored(tied)[EMBEDDING], EMBEDDING: None})
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(tied), LAYOUTS[1]), expected_logits(tied), atol=1e-4)
    assert EMBEDDING not in find_source(probes.job_of(tied, algorithm="ppo"), "critic").weights.files


def test_an_untied_config_without_a_head_is_refused(tied):
    configure(tied, tie_word_embeddings=False)
    with pytest.raises(realplan.InputError, match=r'needs lm_head.weight .* set "tie_word_embeddings": true'):
        probes.Checkpoint.of(tied)


def test_layers_beyond_the_config_are_named_once(inputs, tied, caplog):
    configure(tied, num_hidden_layers=3)
    job = realplan.load_job(tiny.job(inputs, models={"actor": str(tied), "reward": str(inputs / "reward")}))
    for model in job.shapes:
        find_source(job, model)
    (message,) = caplog.messages
    assert "models.actor: tied holds tensors that are not loaded" in message
    assert "model.layers.3.input_layernorm.weight" in message
    assert "and 6 more" in message


def test_a_critic_says_that_it_drops_a_head_of_another_name_but_not_that_of_a_language_model(inputs, tmp_path, caplog):
    critic, job = shutil.copytree(inputs / "reference", tmp_path / "critic"), tiny.job(inputs)
    job["models"]["critic"] = str(critic)
    find_source(realplan.load_job(job), "critic")
    assert not caplog.text
    store(critic, {"v_head.summary.weight": torch.ones(1, 32)})
    find_source(realplan.load_job(job), "critic")
    assert "v_head.summary.weight" in caplog.text
    assert "value head starts afresh" in caplog.text


def test_an_adapter_is_not_passed_over_in_silence(tied, caplog):
    (tied / "adapter_config.json").write_text("{}")
    probes.Checkpoint.of(tied)
    assert "adapter" in caplog.text


def test_two_versions_of_a_tensor_are_refused(tied):
    tensors = stored(tied)
    shard(tied, tensors, {NORM: tensors[NORM]})
    with pytest.raises(realplan.InputError, match="two sets of weights"):
        probes.Checkpoint.of(tied)
    (tied / "model.safetensors").unlink()
    probes.Checkpoint.of(tied)
    shard(tied, tensors, {NORM: tensors[NORM] + 1})
    with pytest.raises(realplan.InputError, match=f"one {NORM} in model-0.safetensors and another in model-1"):
        probes.Checkpoint.of(tied)


def test_quantised_weights_are_refused_though_the_config_does_not_say_so(tied):
    store(tied, {NORM: torch.ones(32, dtype=torch.int8)})
    with pytest.raises(realplan.InputError, match=f"stores {NORM} as I8"):
        probes.Checkpoint.of(tied)

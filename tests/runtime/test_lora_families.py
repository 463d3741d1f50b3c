"""In every family and layout, adapters give peft's logits and gradients, and what is saved loads in peft."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import realplan
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from tests import tiny
from tests.runtime import probes
from tests.runtime.peft_models import adapters_in, adapters_of, load_peft, save_peft
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import with_training
from tests.runtime.test_families import EP_TRAINERS, LAYOUTS, MODELS, SEQUENCES, TRAINERS, logits
from tests.runtime.test_family_plans import has_experts
from tests.runtime.test_fused_kernel_runs import short_job
from tests.runtime.test_invariance import ONE_DEVICE
from tests.runtime.test_lora import assert_same_run, with_lora
from tests.runtime.test_tensor_layouts import VISION_MODELS, save_vision_model

LAID_OUT = {
    "tp": TRAINERS[0],
    "sequence parallel and recomputed": TRAINERS[1],
    "cp": TRAINERS[3],
    "tp above the kv heads": (LAYOUTS[2], Options(sequence_parallel=True)),
}


@pytest.fixture(scope="module", params=MODELS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp(family), family, **MODELS[family])


@pytest.fixture(scope="module")
def start(base, tmp_path_factory):
    return save_peft(base, tmp_path_factory.mktemp("peft"))


@torch.no_grad()
def logits_of(model):
    return torch.cat([model(input_ids=torch.tensor([tokens])).logits[0] for tokens in SEQUENCES]).float().numpy()


def assert_gradients_match(pool, base, start, layout, options):
    model, sequences = load_peft(base, start), [tokens for tokens in SEQUENCES if len(tokens) > 1]
    for tokens in map(torch.tensor, sequences):
        model(tokens[None]).logits[0, :-1].log_softmax(dim=1).gather(1, tokens[1:, None]).sum().backward()
    expected = {name.removeprefix("base_model.model."): it.grad.numpy() for name, it in adapters_of(model).items()}
    answers = probes.ask(pool, probes.gradients, probes.Checkpoint.of(start), layout, options, sequences)
    assert {weight for _, pieces in answers for weight, _, _ in pieces} == expected.keys()
    for norm, pieces in answers:
        assert norm == pytest.approx(np.linalg.norm(np.concatenate([*expected.values()], axis=None)), rel=1e-4)
        for weight, box, values in pieces:
            np.testing.assert_allclose(values, expected[weight][box], atol=2e-4 * np.abs(expected[weight]).max())


@pytest.mark.parametrize("name", LAID_OUT)
@pytest.mark.slow_except("(qwen3_next|gemma3_text)-sequence.*", "qwen2-tp")
def test_gradients_match_peft(pool, base, start, name):
    assert_gradients_match(pool, base, start, *LAID_OUT[name])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "glm4_moe", "qwen3_next"], indirect=True)
@pytest.mark.parametrize(("layout", "options"), EP_TRAINERS[1:3], ids=["tp", "pp"])
def test_gradients_beside_spread_experts_match_peft(pool, base, start, layout, options):
    assert_gradients_match(pool, base, start, layout, options)


@pytest.mark.parametrize(
    ("family", "targets", "layout"),
    [
        # Two of the ranks have no row of v.
        ("llama", ["v_proj", "up_proj"], LAYOUTS[2]),
        ("qwen3_5_text", ["in_proj_b", "k_proj", "out_proj"], LAYOUTS[1]),
        # The first and the last stage have no adapter.
        ("qwen3_5_text", ["q_proj"], Layout(range(3), 1, (2, 1, 1))),
    ],
    indirect=["family"],
)
@pytest.mark.slow
def test_gradients_of_a_few_targets_match_peft(pool, base, targets, layout, tmp_path):
    start = save_peft(base, tmp_path, target_modules=targets)
    for options in (Options(), Options(sequence_parallel=layout.tp > 1, recompute="full")):
        assert_gradients_match(pool, base, start, layout, options)


@pytest.mark.slow_except("gemma3_text")
def test_bf16_is_as_close_to_fp32_as_that_of_peft(pool, base, start):
    exact, rough = logits_of(load_peft(base, start)), logits_of(load_peft(base, start).bfloat16())
    error = np.abs(logits(pool, probes.Checkpoint.of(start).in_bf16(), LAYOUTS[1]) - exact).mean()
    assert 0 < error < 1.5 * np.abs(rough - exact).mean()


def assert_saves_load(pool, run, base, merged, kind=AutoModelForCausalLM):
    """peft, the merged model and a run that starts from the saved folder agree, and differ from the base."""
    model = load_peft(base, run / "actor", kind)
    torch.testing.assert_close(adapters_of(model), adapters_in(run / "actor"), rtol=0, atol=0)
    expected = logits_of(model)
    assert np.abs(expected - logits_of(kind.from_pretrained(base))).max() > 0.1
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(run / "actor"), LAYOUTS[1]), expected, atol=2e-4)
    realplan.save_actor(run, out=merged, merge=True)
    np.testing.assert_allclose(logits_of(kind.from_pretrained(merged)), expected, atol=2e-4)


# Qwen2's own class of tokenizer cannot read the tiny vocabulary.
@pytest.mark.parametrize("family", [name for name in MODELS if name != "qwen2"], indirect=True)
@pytest.mark.slow
def test_a_plan_matches_one_device_and_its_saves_load(inputs, pool, train, family, base, tmp_path):
    job = short_job(inputs, algorithm={"name": "grpo", "kl_coef": 0.1}, batch={"prompts": 2, "samples_per_prompt": 2})
    # The odd element of a gradient is near its rounding error, which a smaller epsilon turns into a whole update.
    job, ep = with_training(with_lora(job, actor=base), adam_epsilon=1e-4), 2 if has_experts(family) else 1
    calls = {
        "default": {"devices": "0-3", "tp": 2, "ep": ep, "offload": True},
        "actor_generate": {"devices": "0-3", "pp": 2, "ep": ep, "draft_tokens": 2},
        "reward_infer": {"devices": 0},
    }
    run = train(job, calls, verifies=True)
    assert_same_run(run, train(job, ONE_DEVICE))
    assert all(line["actor/logprob_gap"] < 1e-5 for line in tiny.read_lines(run / "metrics.jsonl"))
    assert_saves_load(pool, run, base, tmp_path / "merged")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text"], indirect=True)
def test_stages_without_adapters_are_offloaded_saved_and_resumed(inputs, train, base):
    job = with_training(with_lora(job_of(inputs, "sft"), actor=base), lora={"rank": 2, "targets": ["q_proj"]})
    calls = {"default": {"devices": "0-2", "stage_layers": [2, 1, 1], "offload": True}}
    assert_same_run(train(job, calls, resume=train(job, calls, steps=1)), train(job, ONE_DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize("name", VISION_MODELS)
def test_only_the_language_model_beside_a_tower_has_adapters(inputs, pool, train, name, tmp_path):
    base = save_vision_model(tmp_path / "base", name)
    run = train(with_training(with_lora(job_of(inputs, "sft"), actor=base), steps=1), ONE_DEVICE)
    assert_saves_load(pool, run, base, tmp_path / "merged", AutoModelForImageTextToText)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next"], indirect=True)
def test_the_fused_kernels_match(inputs, train, fused_pool, start):
    """The decoder's steps are recorded, and replayed in the second step under other adapters."""
    job = short_job(inputs, algorithm={"name": "grpo", "kl_coef": 0.1}, batch={"prompts": 1, "samples_per_prompt": 2})
    job["models"] = {"actor": str(start), "reward": job["models"]["reward"]}
    job["lengths"] = {"prompt": 8, "response": 3}
    assert_same_run(train(job, {"default": {"devices": "0-1", "tp": 2}}, on=fused_pool), train(job, ONE_DEVICE))

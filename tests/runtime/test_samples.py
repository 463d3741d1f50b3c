"""The rollout buffer's samples, and the loss mask."""

import random
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import realplan
from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.protocol import Phase
from realplan.runtime.samples.batch import Generated
from realplan.runtime.samples.packing import assign
from realplan.runtime.samples.sample import Sample
from tests import tiny
from tests.runtime import probes

ROWS = [(row, 3 + row, ()) for row in range(5)]


@pytest.fixture
def remax(inputs):
    return realplan.load_job(tiny.job(inputs, algorithm="remax", batch={"prompts": 2, "samples_per_prompt": 3}))


def test_a_sample_has_one_id_for_the_whole_run_and_knows_its_group(remax):
    buffer = RolloutBuffer(remax, ROWS, [])
    batches = [buffer.take(Phase("body", step), version=step - 1) for step in (1, 2, 3)]
    samples, greedy = ([s for batch in batches for s in batch.samples[key]] for key in ("tokens", "greedy_tokens"))
    assert [(sample.id, sample.group, sample.member) for sample in samples] == [(n, n // 3, n % 3) for n in range(18)]
    assert [sample.noise_key for sample in samples[6:8]] == [(2, 0), (2, 1)]
    assert [(sample.id, sample.row) for sample in greedy] == [(sample.group, sample.row) for sample in samples[::3]]
    assert sorted(sample.row for sample in greedy[:5]) == list(range(5))


def test_batches_in_flight_come_back_from_a_checkpoint(inputs, tmp_path):
    sizes = {"prompts": 2, "samples_per_prompt": 3}
    remax = realplan.load_job(tiny.job(inputs, algorithm="remax", batch=sizes, training={"staleness": 1}))
    buffer, restored, generator = (
        RolloutBuffer(remax, ROWS, []),
        RolloutBuffer(remax, ROWS, []),
        remax.dataflow.generator,
    )
    for step in (2, 3):
        batch = buffer.take(Phase("body", step), version=1)
        batch.generated["tokens"] = {sample.id: Generated("q", "a", sample.id) for sample in batch.samples["tokens"]}
        batch.scores["greedy_reward"] = {sample.id: 0.5 for sample in batch.samples["greedy_tokens"]}
    buffer.release(Phase("body", 2))
    buffer.save(tmp_path)
    restored.restore(tmp_path, last_step=100)
    assert restored.steps_in_flight == [3]
    again = restored.take(Phase("body", 3), version=99)
    assert again.scores == {"greedy_reward": {4: 0.5, 5: 0.5}}
    assert [(s.response_tokens, s.oldest_version) for s in again.finished(generator)] == [(n, 1) for n in range(12, 18)]


MASKED = [
    Sample(0, 0, 2, 6, untrained=(range(1, 3),)),
    Sample(1, 0, 3, 4),
    Sample(2, 0, 1, 7, untrained=(range(2), range(5, 7))),
]
TRAINED = [[0, 3, 4, 5], [0, 1, 2, 3], [2, 3, 4]]
TOKENS = [random.Random(sample.id).choices(range(len(tiny.WORDS)), k=sample.tokens) for sample in MASKED]


def train_masked(process, checkpoint, algorithm, inputs):
    from realplan.runtime.algorithms import losses_of
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.model.optimizer import Optimizer
    from realplan.runtime.model.weights import load_weights
    from realplan.runtime.passes.train import Trainer

    layout = Layout(range(2), 1, (4,))
    if (model := probes.build(process, checkpoint, layout, load=False)) is None:
        return None
    job = probes.job_of(checkpoint.source.folder, algorithm=algorithm)
    run = Run(job.dataflow["actor_train"], layout, options=Options(micro_batch_sequences=2))
    optimizer = Optimizer(model, job.training, partial(load_weights, model, checkpoint.source, 0))
    tensors = {key: dict(enumerate(map(torch.tensor, values))) for key, values in (inputs | {"tokens": TOKENS}).items()}
    with megatron_compat.as_global_groups(model.groups):
        trainer = Trainer(model, run, job, losses_of(job.dataflow)["actor_train"], assign(MASKED, run, 1), tensors)
        report = trainer.train(optimizer, 0.0)
    return report.means["actor/loss"].total, report.metrics["actor/grad_norm"]


def test_a_loss_sees_only_the_trained_tokens(inputs, pool):
    model, picked = AutoModelForCausalLM.from_pretrained(inputs / "actor"), []
    for sample, tokens, trained in zip(MASKED, map(torch.tensor, TOKENS), TRAINED, strict=True):
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(dim=1).gather(1, tokens[1:, None])
        picked.append(logprobs[sample.prompt_tokens - 1 :][trained])
    loss = -torch.cat(picked).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    (first, first_norm), (second, _) = probes.ask(pool, train_masked, probes.Checkpoint.of(inputs / "actor"), "sft", {})
    assert (first + second, first_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_what_a_masked_token_carries_does_not_reach_ppo(inputs, pool):
    def result(masked_value):
        per_token = [
            [-0.3 * token - 3 if token in trained else masked_value for token in range(sample.response_tokens)]
            for sample, trained in zip(MASKED, TRAINED, strict=True)
        ]
        given = dict.fromkeys(("logprobs", "reference_logprobs", "values"), per_token) | {
            "reward": [[1.0], [0.0], [2.0]]
        }
        return probes.ask(pool, train_masked, probes.Checkpoint.of(inputs / "actor"), "ppo", given)

    assert result(0.0) == result(float("nan"))

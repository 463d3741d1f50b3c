"""Tiny models, prompts and jobs that the tests train on."""

import copy
import json
import random

WORDS = ["<eos>", *(f"w{index}" for index in range(60))]  # 61 tokens, which no TP degree divides.
SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "vocab_size": len(WORDS),
}
CHAT_TEMPLATE = (
    "<bos>{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ cue }}{% endif %}"
)
REWARD_SOURCE = """
def even_share(data_source, solution_str, ground_truth, extra_info=None):
    words = solution_str.split()
    return {"score": sum(int(word[1:]) % 2 == 0 for word in words) / max(1, len(words)), "words": len(words)}
"""


def save_model(folder, family="llama", scores=False, seed=0, outer=None, **config):
    """`outer` has the keys of a vision model's config, and `config` then those of its language model."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(seed)
    settings = {**SHAPE, "initializer_range": 0.2, "eos_token_id": 0, "bos_token_id": None, "num_labels": 1, **config}
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    if outer and not scores:
        kind = transformers.AutoModelForImageTextToText
    keys = {**outer, "text_config": dict(settings), "num_labels": 1} if outer else settings
    model = kind.from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(keys)))
    with torch.no_grad():
        for name, parameter in (*model.named_parameters(), *model.named_buffers()):
            if "norm" in name or "bias" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
            if name.endswith("A_log"):  # As initialised, a state would forget a token at once, and hide a leak.
                parameter.copy_(torch.linspace(-4, 0, len(parameter)))
    model.save_pretrained(folder)
    ids = {"<eos>": 0} | {f"w{index}": index + 1 for index in range(settings["vocab_size"] - 1)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    if family.startswith("qwen3_5"):  # transformers insists on its own class, which decodes words without spaces.
        tokenizer = transformers.Qwen3_5Tokenizer(ids, [], unk_token="<eos>", eos_token="<eos>", pad_token="<eos>")
        tokenizer.add_tokens(list(ids)[1:])
    tokenizer.save_pretrained(folder)
    return folder


def chat_tokenizer(template=CHAT_TEMPLATE):
    """One token for each byte, after a start token."""
    import tokenizers
    import transformers

    pieces = ["<eos>", "<bos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", chat_template=template
    )


def save_chat_model(folder, **options):
    save_model(folder, vocab_size=258, **options)
    chat_tokenizer().save_pretrained(folder)
    return folder


def save_inputs(folder):
    generator = random.Random(0)
    prompts = [" ".join(generator.choices(WORDS[1:], k=generator.randint(1, 8))) for _ in range(17)]
    write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])

    def answer():
        return "".join(f" {word}" for word in generator.choices(WORDS[1:], k=generator.randint(1, 9)))

    write_lines(folder / "answers.jsonl", [{"prompt": prompt, "completion": answer()} for prompt in prompts])
    write_lines(folder / "pairs.jsonl", [{"prompt": p, "chosen": answer(), "rejected": answer()} for p in prompts])
    (folder / "rewards.py").write_text(REWARD_SOURCE)
    save_model(folder / "actor", tie_word_embeddings=True)
    save_model(folder / "reference", seed=1, tie_word_embeddings=False)
    save_model(folder / "reward", scores=True, seed=2, pad_token_id=0)
    return folder


def job(folder, **changes):
    """Seven prompts in two minibatches divide evenly over nothing, and the stop tokens vary the lengths."""
    return {
        "algorithm": {"name": "ppo", "gamma": 0.98, "value_clip": 0.05, "clip_low": 0.1, "clip_high": 0.15},
        "models": {name: str(folder / name) for name in ("actor", "reference", "reward")},
        "cluster": {"device": "cpu", "devices_per_node": 4},
        "batch": {"prompts": 7, "minibatches": 2},
        "lengths": {"prompt": 8, "response": 10},
        "data": str(folder / "prompts.jsonl"),
        "sampling": {"temperature": 0.9, "stop": [2, 3, 4, 5]},
        "training": {"steps": 3, "learning_rate": 1e-3, "critic_learning_rate": 1e-3, "weight_decay": 0.1, "seed": 3},
        **changes,
    }


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def trace_events(run, category):
    return [
        event for event in json.loads((run / "trace.json").read_text())["traceEvents"] if event.get("cat") == category
    ]

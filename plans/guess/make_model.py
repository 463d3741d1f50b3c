"""Writes the example's model: a Llama of two layers with random weights, which knows only the game's words."""

import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL = ["<end>", "<user>", "<assistant>"]
WORDS = [*SPECIAL, *"1234567", "guess", "say", "a", "number", "higher", "lower", "wrong"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_model(folder: Path) -> None:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), bos_token_id=None, eos_token_id=0, initializer_range=0.1, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    make_model(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "model")

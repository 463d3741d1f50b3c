"""Turns a call of a plan into vLLM's arguments, and a model into the config from which vLLM builds it."""

from dataclasses import dataclass
from typing import Any, Self

from realplan.planner.models.shape import Shape
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import Run
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES
from realplan.planner.spec.job import Job, Sampling
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.training import Dtype
from realplan.planner.spec.vllm_rules import ARCHITECTURES
from realplan.planner.units import GIB
from realplan.runtime.data.numerics import Numerics
from realplan.runtime.data.rope_settings import Rope
from realplan.runtime.generation.limits import prefill_budget

PAGE_TOKENS = 16
# A draft continues the latest earlier occurrence of the sequence's last tokens, which are at least and at most so many.
_NGRAM_TOKENS = 2, 4


@dataclass(frozen=True)
class VllmSettings:
    """Holds all that is fixed when vLLM starts."""

    shape: Shape
    numerics: Numerics
    layout: Layout
    dtype: Dtype
    sampling: Sampling
    longest_tokens: int
    # The most sequences, and the most tokens, in one engine step.
    step_sequences: int
    step_tokens: int
    cache_bytes: int
    draft_tokens: int
    # Layers with a window get pages apart from the others, and give up those behind it.
    frees_windows: bool

    @classmethod
    def of(cls, job: Job, run: Run, numerics: Numerics) -> Self:
        call, layout, options, lengths = run.call, run.layout, run.options, job.lengths
        admission = Admission.of(job)
        samples = admission.most_running * job.batch.samples_per_prompt if admission else call.sequences
        sequences = min(-(-samples // layout.dp), DECODE_BATCH_SEQUENCES)
        tokens = prefill_budget(options, lengths)
        page_bytes = PAGE_TOKENS * job.kv_bytes_per_token(call.model, layout.tp, layout.stage_layers)
        # vLLM allows for a window that begins inside a page.
        longest_pages = -(-(lengths.longest + options.draft_tokens) // PAGE_TOKENS) + bool(numerics.windows)
        budget_pages = int((options.kv_cache_gib or 0) * GIB // page_bytes)
        # vLLM keeps one page empty, for padding.
        pages = 1 + min(max(budget_pages, longest_pages), sequences * longest_pages)
        return cls(
            job.shapes[call.model],
            numerics,
            layout,
            job.dtype,
            job.sampling,
            lengths.longest,
            step_sequences=sequences,
            step_tokens=max(min(tokens, sequences * lengths.longest), sequences * (1 + options.draft_tokens)),
            cache_bytes=pages * page_bytes,
            draft_tokens=options.draft_tokens,
            # That pads the two kinds of layer to groups of one size, after which a small cache may hold no sequence.
            frees_windows=pages > 2 * longest_pages,
        )

    def engine_arguments(self) -> dict[str, Any]:
        drafts = {
            "method": "ngram",
            "num_speculative_tokens": self.draft_tokens,
            "prompt_lookup_min": _NGRAM_TOKENS[0],
            "prompt_lookup_max": _NGRAM_TOKENS[1],
        }
        return {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "dtype": "float32" if self.dtype == "fp32" else "bfloat16",
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": self.layout.tp,
            "max_model_len": self.longest_tokens,
            "max_num_seqs": self.step_sequences,
            "max_num_batched_tokens": self.step_tokens,
            "block_size": PAGE_TOKENS,
            "kv_cache_memory_bytes": self.cache_bytes,
            # Beside a size for the cache, this is only the share of the device that must be free at the start.
            "gpu_memory_utilization": 0.01,
            "disable_hybrid_kv_cache_manager": not self.frees_windows,
            "enable_prefix_caching": True,
            "enable_sleep_mode": True,
            "logprobs_mode": "processed_logits",
            "speculative_config": drafts if self.draft_tokens else None,
            "disable_log_stats": not self.draft_tokens,
        }

    def model_config(self) -> dict[str, Any]:
        """Return a `config.json` that states the trainer's arithmetic.

        The checkpoint's own could bring a vision tower or code to run, and vLLM could assume other defaults.
        """
        shape, numerics = self.shape, self.numerics
        window = next(iter(numerics.windows.values()), None)
        layer_types = [
            "sliding_attention" if it in numerics.windows else "full_attention" for it in range(shape.layers)
        ]
        config = {
            "architectures": [ARCHITECTURES[shape.family]],
            "model_type": shape.family,
            "num_hidden_layers": shape.layers,
            "hidden_size": shape.hidden,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "intermediate_size": shape.ffn,
            "vocab_size": shape.vocab,
            "tie_word_embeddings": shape.tied_embeddings,
            "max_position_embeddings": self.longest_tokens + self.draft_tokens,
            "rms_norm_eps": numerics.norm_epsilon,
            "rope_parameters": _rope_parameters(numerics.rope),
            "layer_types": layer_types,
            "use_sliding_window": bool(window),
            "sliding_window": window,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        defaults = shape.architecture.defaults
        if "rope_local_base_freq" in defaults:
            ropes = {"full_attention": numerics.rope, "sliding_attention": numerics.windowed_rope}
            config["rope_parameters"] = {kind: _rope_parameters(rope) for kind, rope in ropes.items()}
        if "query_pre_attn_scalar" in defaults:
            config["query_pre_attn_scalar"] = round(shape.head_dim / numerics.score_scale**2)
        if experts := shape.experts:
            config |= {
                "num_local_experts": experts.count,
                "num_experts_per_tok": experts.top_k,
                "intermediate_size": experts.ffn,
                "moe_intermediate_size": experts.ffn,
                "norm_topk_prob": numerics.router.normalises,
            }
        return config


def _rope_parameters(rope: Rope) -> dict[str, Any]:
    parameters = rope.model_dump(exclude_unset=True) | {"rope_theta": rope.rope_theta}
    original = int(parameters.pop("original_max_position_embeddings", 0))
    if rope.rope_type in ("llama3", "yarn"):
        parameters["original_max_position_embeddings"] = original
    return parameters

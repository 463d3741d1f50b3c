"""Describes Llama, from which every other family is stated as a difference."""

from realplan.planner.models.family import Family

LLAMA = Family("llama", vllm_model="LlamaForCausalLM")

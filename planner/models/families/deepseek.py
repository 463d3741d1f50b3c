"""Describes DeepSeek V2 and V3, which have latent attention, and experts after a few dense layers."""

from realplan.planner.models.family import ExpertLayers, Family

DEEPSEEK_V2 = Family("deepseek_v2", latent_attention=True, experts=ExpertLayers())

DEEPSEEK_V3 = Family("deepseek_v3", latent_attention=True, experts=ExpertLayers(has_router_bias=True))

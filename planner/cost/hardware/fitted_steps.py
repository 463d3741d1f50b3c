"""Holds what benchmarks/fit_steps.py fitted. docs/cost-model.md credits the measurements."""

from realplan.planner.cost.hardware.constants import Driver, Overheads
from realplan.planner.spec.layout import Engine

DRIVER = Driver(
    call_s=0.332,
    padded_token_s=6.27e-08,
    host_copy_share=0.227,
    stream_share=0.883,
    wake_byte_s=56900000000.0,
    sync_s=0.716,
    sync_byte_s=12900000000.0,
)

ENGINES: dict[Engine, Overheads] = {
    "megatron": Overheads(
        unfused_traffic=2.24,
        logit_traffic_bytes=17.0,
        exposed_share=0.482,
        step_s=0.00152,
        sequence_s=1e-05,
        tp_layer_s=2.76e-05,
        micro_batch_s=0.0244,
    ),
    "fsdp": Overheads(
        unfused_traffic=1.43,
        logit_traffic_bytes=17.0,
        exposed_share=0.482,
        block_wait_s=0.00148,
        micro_batch_s=0.0244,
    ),
    "vllm": Overheads(
        unfused_traffic=1.57,
        logit_traffic_bytes=24.0,
        step_s=0.00118,
        sequence_s=3.55e-05,
        tp_layer_s=3.17e-05,
        eager_operation_s=4.32e-05,
    ),
    "sglang": Overheads(
        unfused_traffic=1.57,
        logit_traffic_bytes=24.0,
        step_s=0.000962,
        sequence_s=2.26e-05,
        tp_layer_s=3.17e-05,
        eager_operation_s=4.32e-05,
    ),
}

STEP_RANGE = (0.802, 1.31)

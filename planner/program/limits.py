"""Sizes that bound the runtime's temporary memory, and that the cost model therefore counts."""

from realplan.planner.spec.units import MIB

# A device packs what it sends into one bucket, and receives into another.
BUCKET_BYTES = 64 * MIB

# Logits exist for this many tokens at a time.
LOGITS_CHUNK_TOKENS = 1024
SAMPLING_CHUNK_TOKENS = 128

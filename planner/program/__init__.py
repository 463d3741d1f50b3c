"""A plan lowered to instructions, and the shard maps and schedules that they rest on."""

"""Lowers a plan to instructions, and holds the shard maps and schedules that they rest on."""

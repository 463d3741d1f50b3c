"""Executes a program on Megatron Core: a controller, and one worker process for each device."""

"""Reads other trainers' configs as plans, and writes plans as their configs."""

"""Reads the console logs of other frameworks: their steps' times and lengths, and their configs."""

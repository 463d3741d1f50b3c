"""Whole RL steps from public logs: their plans, the fit to them, and the errors on sources left out of it."""

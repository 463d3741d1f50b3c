"""Draws the figures. Only these modules import matplotlib, and only `report.drawing` imports them."""

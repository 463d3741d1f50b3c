"""Figures. Only these modules import matplotlib, and they are imported when a figure is drawn."""

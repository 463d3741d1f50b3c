"""Prices single kernels and transfers on one kind of device."""

"""Devices, and the time that a trace takes on them."""

"""Devices, processes and progress reporting."""

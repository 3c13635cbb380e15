"""Devices, files and run folders."""

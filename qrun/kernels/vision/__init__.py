"""Resizing, sampling and detection operators."""

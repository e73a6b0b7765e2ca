"""Attention, rotary embedding and mixture-of-experts operators."""

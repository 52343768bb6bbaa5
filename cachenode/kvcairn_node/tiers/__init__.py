"""Tiers move bytes. They never see what a key means."""

"""Upgrades, resizes, drains and restarts under a running cache."""

"""The commands for the people who run a cache."""

"""What nodes share through Redis: the directory, the Redis tier and purge rules."""

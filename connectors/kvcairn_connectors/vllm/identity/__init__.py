"""Naming all that decides a request's KV, so that only equal requests share it.

spaces.py    which space a request is in
adapters.py  LoRA adapters
media.py     images and sounds
"""

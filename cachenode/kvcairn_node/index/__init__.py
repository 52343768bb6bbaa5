"""The index decides what is where. It does no I/O, takes no lock and reads no clock."""

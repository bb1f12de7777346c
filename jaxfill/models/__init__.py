"""One decoder for every family, with its cache, taps, edits, sharding and generation."""

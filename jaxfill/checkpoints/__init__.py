"""Reading, checking, converting and sizing checkpoints."""

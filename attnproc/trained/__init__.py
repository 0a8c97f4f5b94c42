"""The branches that trained sparse methods add to attention, and the reader of their checkpoints."""

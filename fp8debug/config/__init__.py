"""Rules as frozen data, and Transformer Engine's YAML read into the same rules."""

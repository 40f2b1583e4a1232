"""`fd.compare`: runs two programs in float64, and aligns them by their values."""

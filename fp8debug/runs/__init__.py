"""Records on the host: the store and the sinks."""

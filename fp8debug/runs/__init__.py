"""Records on the host: sinks, the stored run and the report. Nothing here traces."""

"""Programs: tracing, containers, the graph, and what each primitive is like."""

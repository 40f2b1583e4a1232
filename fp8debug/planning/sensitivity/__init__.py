"""Which layers a recipe harms, by how much, and why."""

"""Which layers a recipe harms, and the recipe and remedies that each should get."""

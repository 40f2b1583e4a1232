"""A recipe for each layer, chosen to fit a budget and then measured."""

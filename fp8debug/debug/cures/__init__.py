"""Changes to a traced function that cure a finding, and `fix`, which makes them."""

"""Why does this call go wrong? A folder for each question, and `diagnosis` over them."""

"""HTML pages that need nothing else: one style, the pictures, and `write_page`."""

"""The checks. Each takes a `Timeline`, and yields its symptoms and what it excused."""

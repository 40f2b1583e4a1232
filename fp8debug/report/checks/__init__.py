"""The checks. Each takes a `Timeline`, and yields the signs of faults and what it excused."""

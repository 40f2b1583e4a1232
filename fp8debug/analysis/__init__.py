"""One-off questions about a function: non-finite values, range, accuracy and harm."""

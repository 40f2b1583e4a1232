"""The thresholds of `check_range`. Whether a value fits is a matter of its dtype alone."""

# The share of a gradient's magnitude that a safe loss scale may lose to underflow. Some elements
# are always near zero, so no scale loses nothing.
LOST = 0.01
SHOWN = 10  # layers of a printed report, so that it fits on a screen

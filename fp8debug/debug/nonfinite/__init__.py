"""Where was this NaN or Inf born?"""

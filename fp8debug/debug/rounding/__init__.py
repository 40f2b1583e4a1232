"""Which rounding is to blame?"""

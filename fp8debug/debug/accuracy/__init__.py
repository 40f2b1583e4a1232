"""Do two runs of one function agree?"""

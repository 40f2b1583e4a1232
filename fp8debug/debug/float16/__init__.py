"""Will it survive float16?"""

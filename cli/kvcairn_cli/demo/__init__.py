"""`kvcairn demo`"""

"""Poses in text and in arrays: telling them from clouds, parsing them and encoding them.

`content` chooses among the forms, each of which has a module. `io.trajectories` opens the files.
"""

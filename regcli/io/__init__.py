"""Reading and writing files. `formats` lists the cloud formats, and `clouds` dispatches to them.

A reader takes bytes and raises `InputError`; its caller puts the file's name in front.
"""

"""File formats, one to a file. Readers take bytes and raise `InputError`; `clouds` puts the file's name in front."""

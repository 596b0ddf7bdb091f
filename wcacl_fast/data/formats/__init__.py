"""The formats of users' files, each read row by row."""

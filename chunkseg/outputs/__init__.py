"""The directories that commands write for the user, and the disk space that they need."""

"""From what a user names, such as a folder or a Hub data set, to files."""

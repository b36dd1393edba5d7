"""One module for each `capsie` command.

A command imports whatever needs torch inside its function, so that `--help` and mistakes in its flags answer at once.
"""

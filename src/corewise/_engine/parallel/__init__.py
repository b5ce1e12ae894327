"""One model over several processes.

The engine stays in the caller's process, the *driver*. It sends each step through a socket to rank 0, which
broadcasts it, takes part in it, samples, and sends the tokens back. So a rank that dies takes only other
ranks with it, and the caller gets an error.

This file imports nothing, since the command line asks `launcher` about every run.
"""

class UsageError(ValueError):
    """A fault in what the user gave. Its message names the cause and the fix, and is shown without a traceback."""

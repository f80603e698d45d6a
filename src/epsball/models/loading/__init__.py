"""From a name or a file to a `Model`, with the preprocessing that its weights expect."""

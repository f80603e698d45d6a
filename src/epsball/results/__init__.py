"""What a job leaves on disk (its folder and its shards), and how each kind of result is shown."""

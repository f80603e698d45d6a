"""What a job leaves on disk: its folder, its shards, its tables and its report."""

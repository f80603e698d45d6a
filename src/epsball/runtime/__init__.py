"""The process that a job runs in: devices, other processes, files, progress and messages."""

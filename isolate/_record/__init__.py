"""What a sweep writes to disk: the resume file and the logs."""

"""Process plumbing: signals, stalls, child processes, output, concurrency, HTTP and retries."""
